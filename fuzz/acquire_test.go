package fuzz

import (
	"context"
	"slices"
	"time"

	"github.com/residency/residency/tracker"
)

// A set is accesses that were granted together.
type set struct {
	id int
	as []*access
	ls tracker.Leases
}

// A verdict is what the model expects of an acquire.
type verdict struct {
	allowed []error
	refused bool // it cannot succeed
	busy    bool
	fate    fate
}

func (v *verdict) may(cond bool, err error) {
	if cond {
		v.allowed = append(v.allowed, err)
	}
}

func (v *verdict) must(cond bool, err error) {
	v.may(cond, err)
	v.refused = v.refused || cond
}

func (w *world) predict(as []*access) (v verdict) {
	for _, m := range w.mems[1:] {
		v.may(!w.fits(m, as), tracker.ErrOutOfMemory)
	}
	v.may(!w.fitsHost(as), tracker.ErrOutOfMemory)
	for i, a := range as {
		v.must(a.writes() && a.b.readOnly, tracker.ErrReadOnly)
		v.must(a.selfOverlaps(), tracker.ErrOverlap)
		v.may(!a.unaligned && w.held(a), tracker.ErrAlignment)
		v.busy = v.busy || a.b.busy(a.at, a.writes())
		if a.reads() {
			v.fate = max(v.fate, a.b.worst(a.at))
		}
		for _, o := range as[:i] {
			clash := a.clashes(o)
			// One may lie in a hold, which the other leaves.
			v.may(clash && w.held(a), tracker.ErrAlignment)
			v.may(clash && w.held(o), tracker.ErrAlignment)
			v.must(clash && a.m != o.m, tracker.ErrOverlap)
			v.may(clash && a.m.index > 0 && (!a.unaligned || !o.unaligned), tracker.ErrAlignment)
		}
	}
	v.must(v.busy, tracker.ErrBusy)
	v.may(v.fate != sound, tracker.ErrLost)
	return v
}

func request(ctx context.Context, tr *tracker.Tracker, as []*access, try bool) (tracker.Leases, error) {
	theirs := make([]tracker.Access, len(as))
	spans := false
	for i, a := range as {
		if theirs[i] = a.a; try {
			theirs[i] = a.a.Try()
		}
		spans = spans || a.m != as[0].m
	}
	switch {
	case spans:
		for i, a := range as {
			theirs[i] = theirs[i].On(a.m.Memory)
		}
		return tr.AcquireAll(ctx, theirs...)
	case len(as) > 1:
		return as[0].m.AcquireAll(ctx, theirs...)
	}
	l, err := as[0].m.Acquire(ctx, theirs[0])
	return tracker.Leases{l}, err
}

// acquire returns the granted set, or nil after a refusal that the model allows.
func (w *world) acquire(as []*access) *set {
	v, ctx := w.predict(as), w.ctx
	try := w.choose.oneIn(4)
	if v.busy || len(w.open) > 0 && slices.Contains(v.allowed, tracker.ErrOutOfMemory) {
		// It would wait for this very goroutine.
		if try = !w.choose.oneIn(3); !try {
			var stop func()
			ctx, stop = cancelAtWait(ctx, w.choose(2), time.Millisecond)
			defer stop()
			v.may(true, context.Canceled)
		}
	}
	w.serial++
	w.note("s%d = acquire %v, try %t", w.serial, as, try)
	audit := w.audit(as)
	ls, err := request(ctx, w.tr, as, try)
	for _, a := range as {
		a.b.each(a.at, func(c *cell) { c.may |= a.m.bit() })
	}
	if w.noticeLosses(); w.faulty {
		now := w.predict(as)
		v.fate, v.allowed = now.fate, append(v.allowed, now.allowed...)
	}
	if !w.did(err, v.allowed...) {
		return nil
	}
	if v.refused {
		w.fail("the acquire succeeded, want one of %v", v.allowed)
	}
	s := &set{w.serial, as, ls}
	w.giveUp(s)
	if !w.arrived(s, v) {
		ls.Cancel()
		return nil
	}
	audit()
	w.granted(s)
	return s
}

// giveUp notes that an eviction during a Write on the host drops what only devices have.
func (w *world) giveUp(s *set) {
	for _, a := range s.as {
		if a.mode == write && a.m.index == 0 && !a.b.onDisk {
			a.b.doubt(a.at)
			a.b.each(a.at, func(c *cell) { c.givenUp = true })
		}
	}
}

// arrived waits for the leases whose events the test cannot leave to a command.
func (w *world) arrived(s *set, v verdict) bool {
	// Whatever is ordered after a failed command may be skipped.
	doomed := slices.ContainsFunc(w.jobs, func(j *job) bool { return j.fails })
	v.may(doomed, errKernel)
	for i, a := range s.as {
		if w.Audit || w.faulty || doomed || v.fate != sound || a.m.index == 0 {
			err := s.ls[i].Wait(w.patient)
			if w.fatal && err != nil {
				w.noticeLosses()
				v.may(w.predict(s.as).fate != sound, tracker.ErrLost)
			}
			if !w.did(err, v.allowed...) {
				return false
			}
		}
	}
	if w.noticeLosses(); v.fate == lost {
		w.fail("lost bytes were granted for reading")
	}
	return true
}

func (w *world) granted(s *set) {
	for i, a := range s.as {
		a.b.lock(a.at, a.writes(), 1)
		if a.reads() {
			a.b.each(a.at, func(c *cell) { c.sure |= a.m.bit() })
		}
		aliased := slices.ContainsFunc(s.as, func(o *access) bool { return o != a && a.clashes(o) })
		if err := checkLayout(a, s.ls[i], aliased || w.held(a)); err != nil {
			w.fail("%v: %v", a, err)
		}
		if !aliased { // an alias may reach beyond the hold
			w.checkHeldPlace(a, s.ls[i])
		}
	}
}

// audit returns a check that, since the call, each memory has received only bytes
// of as that were not valid there.
func (w *world) audit(as []*access) (check func()) {
	if !w.Audit || w.mems[1].sim == nil {
		return func() {}
	}
	w.finishJobs()
	type transfer struct {
		b      *buffer
		at, to int
	}
	due, seen, valid := make([]int64, len(w.mems)), map[transfer]bool{}, map[*buffer][]places{}
	for _, a := range slices.DeleteFunc(slices.Clone(as), func(a *access) bool { return !a.reads() }) {
		if valid[a.b] == nil {
			valid[a.b] = w.where(a.b)
		}
		for _, i := range a.at {
			in := valid[a.b][i]
			for _, to := range []int{a.m.index, 0} {
				if in&(1<<to) != 0 || to != a.m.index && w.Sim.Peer {
					break
				}
				if t := (transfer{a.b, i, to}); !seen[t] {
					seen[t] = true
					due[to]++
				}
			}
		}
	}
	before, launches := w.received(), make([]int64, len(w.mems))
	for _, m := range w.mems[1:] {
		launches[m.index] = m.sim.Counters().Launches
	}
	return func() {
		for i, n := range w.received() {
			if n-before[i] > due[i]+w.numbersOfRows(i, launches[i]) {
				w.fail("m%d received %d B, but lacked only %d", i, n-before[i], due[i])
			}
		}
	}
}

// numbersOfRows returns the most bytes that have told the library's own launches, since there were so many,
// where scattered rows lie on a memory.
func (w *world) numbersOfRows(memory int, launches int64) (n int64) {
	for _, b := range w.bufs {
		if memory > 0 {
			n = max(n, (w.mems[memory].sim.Counters().Launches-launches)*4*int64(b.Len()/5))
		}
	}
	return n
}

func (w *world) received() []int64 {
	n := make([]int64, len(w.mems))
	for _, m := range w.mems[1:] {
		c := m.sim.Counters()
		n[0], n[m.index] = n[0]+c.Downloaded, c.Uploaded+c.Peer
	}
	return n
}
