package tracker

import (
	"cmp"
	"fmt"
	"hash/maphash"
	"log/slog"
	"runtime"
	"slices"
	"strings"
	"sync"
)

// Debug makes the tracker look for misuse.
//
// A host write with no write lease fails the next acquire of those bytes with a
// *MisuseError. A device write under a read lease fails the next acquire of that
// buffer. Each is reported once; what no acquire has reported, Unregister or Close
// does, after it has succeeded.
//
// A WaitError tells where the leases in its way were taken, and a teardown that has
// to wait for a lease logs that. With no Logger, the log is slog.Default.
//
// It is slow: nothing is a hit, the host keeps a second copy of each buffer, and a
// read lease on a device is downloaded twice, which Stats does not count.
func Debug() Option {
	return func(t *Tracker) { t.debug = &debugger{seed: maphash.MakeSeed(), leases: map[*record]struct{}{}} }
}

// A debugger knows the leases that have not ended. It is nil outside debug mode; forget
// and held accept that.
type debugger struct {
	seed maphash.Seed // immutable

	mu sync.Mutex
	// Guarded by mu.
	leases map[*record]struct{}
	taken  uint64
}

func (h trackerHooks) Debugging() bool { return h.t.debug != nil }

// A callStack is where a lease was taken.
type callStack struct {
	order   uint64
	callers []uintptr
	users   []string // the arguments of tasks, which say more than the runtime's callers
}

func (h trackerHooks) NameLease(lease any, users []string) {
	if u := lease.(*Lease).u; u != nil && u.taken != nil {
		h.t.debug.mu.Lock()
		defer h.t.debug.mu.Unlock()
		u.taken.users = users
	}
}

func (s callStack) String() string {
	if len(s.users) > 0 {
		return "\n\t" + strings.Join(s.users, "\n\t")
	}
	var b strings.Builder
	frames := runtime.CallersFrames(s.callers)
	for more := true; more; {
		var f runtime.Frame
		if f, more = frames.Next(); !strings.Contains(f.Function, "residency/tracker.") {
			fmt.Fprintf(&b, "\n\t%s (%s:%d)", f.Function, f.File, f.Line)
		}
	}
	return b.String()
}

// remember notes where a lease was taken.
func (d *debugger) remember(u *record) {
	callers := make([]uintptr, 24)
	callers = callers[:runtime.Callers(2, callers)]
	d.mu.Lock()
	defer d.mu.Unlock()
	d.taken++
	u.taken = &callStack{order: d.taken, callers: callers}
	d.leases[u] = struct{}{}
}

func (u *record) describe() string {
	g := u.g
	return fmt.Sprintf("a lease of bytes %v of buffer %q on %q, taken at%v", g.shape, g.replica.st.buf.name(), g.mem, u.taken)
}

func (d *debugger) forget(u *record) {
	if d != nil {
		d.mu.Lock()
		delete(d.leases, u)
		d.mu.Unlock()
	}
}

// held describes the oldest few leases whose grants match.
func (d *debugger) held(match func(*grant) bool) (described []string) {
	if d == nil {
		return nil
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	var found []*record
	for u := range d.leases {
		if match(u.g) {
			found = append(found, u)
		}
	}
	slices.SortFunc(found, func(a, b *record) int { return cmp.Compare(a.taken.order, b.taken.order) })
	const most = 8
	for _, u := range found[:min(len(found), most)] {
		described = append(described, u.describe())
	}
	return described
}

// warnOfLeases logs what a teardown of st on m, or everywhere, is about to wait
// for, since one with no deadline would otherwise hang in silence.
func (st *state) warnOfLeases(m *Memory) {
	t := st.buf.t
	for _, lease := range t.debug.held(func(g *grant) bool { return g.replica.st == st && (m == nil || g.mem == m) }) {
		t.log.Warn("a teardown waits for a lease that has not been released", slog.String("lease", lease))
	}
}
