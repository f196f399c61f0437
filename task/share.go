package task

import (
	"cmp"
	"context"
	"errors"
	"sync"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/certain"
	"github.com/residency/residency/internal/recycle"
	"github.com/residency/residency/region"
	"github.com/residency/residency/task/internal/deps"
)

// This file divides the bytes of a batch among its leases, and tells each lease how its writers ended.

// A share is the bytes of one lease of a batch.
type share struct {
	first  *operand // the first that lies in it; valid until the flight lands
	buffer uint64
	bytes  region.Range
	writes bool
	merged bool // it serves ranges other than the first's
	task   int  // the first that uses it
}

// A part is the bytes of one operand of a batch.
type part struct {
	bytes  region.Range
	share  int16
	task   int16
	writes bool
}

const (
	fewShares = 16   // the latest ones, which are all that an operand is compared with
	maxShares = 4096 // or an index would not fit a part
)

// add appends n and its shares, unless those could be too many. Ranges that touch share a lease if
// they lie a multiple of align apart. If align is zero, only equal ones do.
func (b *batch) add(n *node, align int64) bool {
	if len(b.shares)+len(n.operands) > maxShares {
		return false
	}
	for i := range n.operands {
		op := &n.operands[i]
		at := b.shareFor(op, align)
		b.parts = append(b.parts, part{op.shape.Bounds(), int16(at), int16(len(b.nodes)), op.writes})
	}
	b.nodes = append(b.nodes, n)
	return true
}

// shareFor returns the index of a share that serves op from now on.
func (b *batch) shareFor(op *operand, align int64) int {
	if at, ok := b.bySet[op.Set]; ok && b.shares[at].take(op, align) {
		return int(at)
	}
	at := len(b.shares) - 1
	for at >= max(0, len(b.shares)-fewShares) && !b.shares[at].take(op, align) {
		at--
	}
	if at < max(0, len(b.shares)-fewShares) {
		at = len(b.shares)
		b.shares = append(b.shares, share{first: op, buffer: op.buffer, bytes: op.shape.Bounds(), writes: op.writes, task: len(b.nodes)})
		if old := at - fewShares; old >= 0 {
			if b.bySet == nil {
				b.bySet = map[*deps.Set[*node, setNotes]]int16{}
			}
			b.bySet[b.shares[old].first.Set] = int16(old)
		}
	}
	return at
}

// take makes s serve op, if it can. Bytes that no task writes never come under a write, as that
// would end their copies elsewhere.
func (s *share) take(op *operand, align int64) bool {
	switch bytes := op.shape.Bounds(); {
	case s.buffer != op.buffer || bytes.Lo > s.bytes.Hi || bytes.Hi < s.bytes.Lo:
		return false
	case bytes == s.bytes:
		s.writes = s.writes || op.writes
	case align == 0 || bytes.Empty() || s.bytes.Empty() || (bytes.Lo-s.bytes.Lo)&(align-1) != 0:
		return false
	case s.writes != op.writes && (op.writes || !s.bytes.Contains(bytes)):
		return false
	default:
		s.bytes, s.merged = s.bytes.Hull(bytes), true
	}
	return true
}

// cut leaves at most the first few tasks, with no merged share.
func (b *batch) cut(tasks int) {
	nodes := b.nodes
	clear(b.bySet)
	b.nodes, b.shares, b.parts = nodes[:0], recycle.Emptied(b.shares), b.parts[:0]
	for _, n := range nodes[:tasks] {
		if !b.add(n, 0) {
			break
		}
	}
	clear(nodes[len(b.nodes):])
}

// A shareEnd is the event that ends one written share of a batch. It is an engine.PartialWrite:
// without it, one failed kernel would lose the ranges of all the others under its lease.
type shareEnd struct {
	certain.Flag
	events []device.Event // of the batch
	parts  []part
	share  int

	judge   sync.Once // sets what follows, if the last event has failed
	err     error
	spoiled []region.Range
}

// endOf returns the event that ends one lease of f, which is a batch.
func (f *flight) endOf(lease int) *shareEnd {
	return &shareEnd{Flag: certain.Flag{Certain: certain.All(f.events...)}, events: f.events, parts: f.parts, share: lease}
}

func (e *shareEnd) last() device.Event { return e.events[len(e.events)-1] }

func (e *shareEnd) Wait(ctx context.Context) error {
	err := e.last().Wait(ctx)
	if done, outcome := e.Poll(); done {
		return outcome
	}
	return err
}

// Poll gives the error of the first task if that was skipped, or else that of a writer that ran.
func (e *shareEnd) Poll() (bool, error) {
	if done, err := e.last().Poll(); !done || err == nil {
		return done, nil
	}
	e.judge.Do(func() {
		if _, err := e.events[0].Poll(); errors.Is(err, device.ErrSkipped) {
			e.err = err
			return
		}
		for _, p := range e.parts {
			if !p.writes || int(p.share) != e.share || int(p.task) >= len(e.events) {
				continue
			}
			if _, err := e.events[p.task].Poll(); err != nil && !errors.Is(err, device.ErrSkipped) {
				e.err, e.spoiled = cmp.Or(e.err, err), append(e.spoiled, p.bytes)
			}
		}
	})
	return true, e.err
}

func (e *shareEnd) Spoiled() []region.Range { return e.spoiled }
