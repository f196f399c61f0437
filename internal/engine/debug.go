package engine

import (
	"cmp"
	"context"
	"fmt"
	"hash/maphash"
	"maps"
	"runtime"
	"slices"
	"strings"
	"sync"

	"github.com/residency/residency/internal/engine/coherence"
	"github.com/residency/residency/internal/engine/fault"
	"github.com/residency/residency/internal/transfer"
)

// A debugger knows the leases of debug mode, from their grant until they have had their effect. It is
// nil outside that mode, and then its methods do nothing.
type debugger struct {
	seed maphash.Seed // immutable

	mu sync.Mutex
	// Guarded by mu, as is all of a watchedLease.
	leases map[*coherence.Record]*watchedLease
	taken  uint64
}

// A watchedLease is where a lease was taken, and what it saw.
type watchedLease struct {
	grant   *coherence.Grant
	order   uint64
	callers []uintptr
	users   []string // the arguments of tasks, which say more than the runtime's callers
	digest  *uint64  // of a read on a device, once its bytes are in place
	ended   bool
}

func newDebugger() *debugger {
	return &debugger{seed: maphash.MakeSeed(), leases: map[*coherence.Record]*watchedLease{}}
}

func (l *watchedLease) String() string {
	if len(l.users) > 0 {
		return "\n\t" + strings.Join(l.users, "\n\t")
	}
	var b strings.Builder
	frames := runtime.CallersFrames(l.callers)
	for more := true; more; {
		var f runtime.Frame
		f, more = frames.Next()
		if !strings.Contains(f.Function, "residency/tracker.") && !strings.Contains(f.Function, "residency/internal/engine.") {
			fmt.Fprintf(&b, "\n\t%s (%s:%d)", f.Function, f.File, f.Line)
		}
	}
	return b.String()
}

// edit calls f with what is known of u, if anything is.
func (d *debugger) edit(u *coherence.Record, f func(*watchedLease)) {
	if d != nil {
		d.mu.Lock()
		defer d.mu.Unlock()
		if l := d.leases[u]; l != nil {
			f(l)
		}
	}
}

// examine notes where the leases of a granted request were taken, and returns any misuse
// of their buffers.
func (d *debugger) examine(q *request) error {
	if d == nil || q.Purpose != coherence.ForLease {
		return nil
	}
	callers := make([]uintptr, 28)
	callers = callers[:runtime.Callers(2, callers)]
	for _, p := range q.Parts {
		d.mu.Lock()
		d.taken++
		d.leases[p.Record()] = &watchedLease{grant: p.Record().Grant(), order: d.taken, callers: callers}
		d.mu.Unlock()
		if err := p.State.TakeMisuse(p.Shape, false); err != nil {
			return err
		}
	}
	return nil
}

// watch takes the digest of a read on a device, whose bytes are in place.
func (d *debugger) watch(p *coherence.Part) {
	if p.Watched() {
		digest := d.digest(p.Record().Grant())
		d.edit(p.Record(), func(l *watchedLease) { l.digest = digest })
	}
}

// end notes that the user has ended the lease of u.
func (d *debugger) end(u *coherence.Record) { d.edit(u, func(l *watchedLease) { l.ended = true }) }

// finish forgets u, and notes misuse if the device's bytes changed under that read.
func (d *debugger) finish(u *coherence.Record) {
	var known watchedLease
	d.edit(u, func(l *watchedLease) {
		known = *l
		delete(d.leases, u)
	})
	if known.digest == nil {
		return
	}
	g, r := known.grant, known.grant.Replica()
	if now := d.digest(g); now != nil && *now != *known.digest {
		r.State().Misused(&fault.MisuseError{Buffer: r.Owner().String(), Memory: r.Memory().Name, Range: g.Shape().Bounds(), Taken: known.String()})
	}
}

// digest hashes g's bytes on its device, or returns nil if they cannot be read. The caller has a lease on g.
func (d *debugger) digest(g *coherence.Grant) *uint64 {
	data, r := make([]byte, g.Shape().Size()), g.Replica()
	var parts []transfer.Part
	var filled int64
	for run := range g.Runs {
		rect := transfer.Rect{Dst: filled, Src: run.Lo, Width: run.Len(), Rows: 1}
		parts, filled = append(parts, transfer.Part{Mem: r.Mem(), Host: transfer.Host{Bytes: data}, Rect: rect}), filled+run.Len()
	}
	if r.Memory().Link.Download(context.Background(), parts, 0) != nil {
		return nil
	}
	sum := maphash.Bytes(d.seed, data)
	return &sum
}

// held describes the oldest few leases that have not ended, and whose grants match.
func (d *debugger) held(match func(*coherence.Grant) bool) (described []string) {
	if d == nil {
		return nil
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	found := slices.DeleteFunc(slices.Collect(maps.Values(d.leases)), func(l *watchedLease) bool { return l.ended || !match(l.grant) })
	slices.SortFunc(found, func(a, b *watchedLease) int { return cmp.Compare(a.order, b.order) })
	const most = 8
	for _, l := range found[:min(len(found), most)] {
		r := l.grant.Replica()
		described = append(described, fmt.Sprintf("a lease of bytes %v of buffer %q on %q, taken at%v", l.grant.Shape(), r.Owner(), r.Memory(), l))
	}
	return described
}

// Leases describes, in debug mode, the oldest few leases in m.
func (m *Memory) Leases() []string {
	return m.t.debug.held(func(g *coherence.Grant) bool { return g.Replica().Memory() == &m.mem })
}

// NameLease makes debug mode describe l by its users, and not by its call stack.
func (t *Tracker) NameLease(l *Lease, users []string) {
	t.debug.edit(l.Record(), func(l *watchedLease) { l.users = users })
}
