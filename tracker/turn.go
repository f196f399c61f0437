package tracker

import (
	"context"
	"errors"
	"slices"
	"sync"

	"github.com/residency/residency/internal/hook"
)

// A call that gives or changes a buffer's contents first takes its turn among the tasks that
// runtimes have queued. Otherwise it would answer with bytes from before those tasks, or they would
// overwrite what it did. A buffer counts its queued uses, so a call on one with none asks nobody.

// followsTasks reports whether a, which has a buffer, may have to wait for a queued task.
func (a Access) followsTasks() bool { return a.flags&scheduled == 0 && a.src.buf.queued.Load() != 0 }

func mayFollowTasks(a Access) bool { return a.src != nil && a.src.buf != nil && a.followsTasks() }

// A turn is a call's place among the tasks of every runtime. The zero turn had none to follow.
type turn struct {
	ends      []func(granted bool)
	granted   bool  // the call has got its bytes
	unwritten error // as in hook.Turn
}

// end lets later tasks go on. Leases that the call has taken keep them waiting from then on.
func (u *turn) end() {
	for _, end := range u.ends {
		end(u.granted)
	}
}

// takeTurn waits for the tasks that conflict with accesses, which were given to m, or to the tracker
// if m is nil. After an error the turn has ended.
func (t *Tracker) takeTurn(ctx context.Context, m *Memory, as []Access, saves bool) (turn, error) {
	if !slices.ContainsFunc(as, mayFollowTasks) {
		return turn{}, nil
	}
	c := hook.Call{Saves: saves}
	for _, a := range as {
		var p part
		if err := t.resolveAccess(m, a, &p); err != nil {
			return turn{}, err
		}
		use := hook.Use{Buffer: uint64(p.st.buf.id), Bytes: hook.NoBytes}
		if !p.shape.Empty() {
			use.Bytes, use.Reads, use.Writes = p.shape, a.flags&reads != 0, p.writes()
		}
		c.Uses, c.Try = append(c.Uses, use), c.Try || a.flags&try != 0
	}
	return t.followSchedulers(ctx, c)
}

func (t *Tracker) followSchedulers(ctx context.Context, c hook.Call) (u turn, _ error) {
	if err := checkContext(ctx); err != nil {
		return u, err
	}
	for _, s := range t.schedulers.list() {
		got, err := s.TakeTurn(ctx, c)
		if err != nil {
			u.end()
			return turn{}, err
		}
		if u.unwritten = errors.Join(u.unwritten, got.Unwritten); got.End != nil {
			u.ends = append(u.ends, got.End)
		}
	}
	return u, nil
}

// schedulers are the runtimes that use a tracker.
type schedulers struct {
	mu  sync.Mutex
	all []hook.Scheduler // guarded by mu; copied on write
}

func (s *schedulers) list() []hook.Scheduler {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.all
}

func (h trackerHooks) Schedule(added hook.Scheduler) (stop func()) {
	s := h.t.schedulers
	s.mu.Lock()
	defer s.mu.Unlock()
	s.all = append(slices.Clip(s.all), added)
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.all = slices.DeleteFunc(slices.Clone(s.all), func(o hook.Scheduler) bool { return o == added })
	}
}

func (trackerHooks) CountQueued(access any, n int32) {
	a := access.(*Access)
	if a.src.buf.queued.Add(n); a.flags&scheduled == 0 { // a runner may be reading it by the second call
		a.flags |= scheduled
	}
}
