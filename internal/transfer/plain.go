package transfer

import (
	"errors"
	"os"
	"sync"

	"github.com/residency/residency/internal/hostmem"
)

const plainStageSize = 2 << 20

// sharedPlain holds the plain stages of all links that have no Config.HostBytes.
var sharedPlain = sync.Pool{New: func() any { return &stage{bytes: make([]byte, plainStageSize)} }}

// A plainPool holds the memory of one direction's plain stages. The directions have a pool
// each, since a write-back is often what an upload waits for.
type plainPool struct {
	// Immutable.
	size int64 // of one stage
	most int   // zero if the stages come from sharedPlain

	mu sync.Mutex
	// Guarded by mu.
	idle  []*stage
	count int          // those that exist or are being made
	line  line[*stage] // a waiter that is handed nil makes the stage itself
}

// get borrows a stage, without a queue, from a bounded pool. It returns errNoStage if cancel
// is closed first, or if the wait is long and c can do without.
func (p *plainPool) get(c call, cancel <-chan struct{}) (s *stage, err error) {
	var w *waiter[*stage]
	p.mu.Lock()
	switch n := len(p.idle); {
	case n > 0:
		s, p.idle = p.idle[n-1], p.idle[:n-1]
	case p.count < p.most:
		p.count++
	default:
		w = p.line.join(c.rank)
	}
	p.mu.Unlock()
	if w != nil {
		var ok bool
		if s, ok = p.line.wait(w, &p.mu, cancel, func() bool { return !c.files }); !ok {
			return nil, errNoStage
		}
	}
	if s == nil {
		if s, err = p.make(); err != nil {
			p.put(nil)
		}
	}
	return s, err
}

// make maps a stage if it is whole pages. In the Go heap it would let as much garbage pile up.
func (p *plainPool) make() (*stage, error) {
	if p.size%int64(os.Getpagesize()) != 0 {
		return &stage{bytes: make([]byte, p.size)}, nil
	}
	b, err := hostmem.Map(p.size)
	if err != nil {
		return nil, err
	}
	return &stage{bytes: b, mapped: b}, nil
}

// put gives back a stage, or with nil the right to make one.
func (p *plainPool) put(s *stage) {
	if p.most == 0 {
		sharedPlain.Put(s)
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case !p.line.empty():
		p.line.next().handed <- s
	case s == nil:
		p.count--
	default:
		p.idle = append(p.idle, s)
	}
}

// wanted reports whether a waiter ranks before r, or with ties set, no later than r.
func (p *plainPool) wanted(r rank, ties bool) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.line.ahead(r, ties)
}

func (p *plainPool) close() (err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, s := range p.idle {
		err = errors.Join(err, hostmem.Unmap(s.mapped))
	}
	p.idle, p.count = nil, p.count-len(p.idle)
	return err
}
