package fuzz

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/residency/residency/device"
	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/evict"
	"github.com/residency/residency/tracker"
)

// An actor is one goroutine of a crowd.
type actor struct {
	*crowd
	choose chooser
	last   []*access
	jobs   []*job
	hurry  bool // it waits for none of its commands
}

func (a *actor) memory(from int) *memory { return a.mems[from+a.choose(len(a.mems)-from)].Load() }

func (a *actor) buffer() *buffer { return a.bufs[a.choose(1+a.choose(len(a.bufs)))].Load() }

func (a *actor) step() {
	// A teardown can begin at any time.
	ctx, allowed := a.ctx, []error{tracker.ErrClosed}
	if a.choose.oneIn(6) {
		var stop func()
		ctx, stop = cancelAtWait(ctx, a.choose(4), time.Duration(a.choose(500))*time.Microsecond)
		defer stop()
		allowed = append(allowed, context.Canceled)
	}
	switch k := a.choose(100); {
	case a.pinning && k < 20:
		a.fix(ctx, allowed)
	case a.cfg.Patterns && k < 15:
		a.play(ctx, allowed)
	case a.cfg.Dir != "" && k >= 66 && k < 74:
		a.meddleBelow(ctx, allowed)
	case a.spanning && k < 40:
		a.takeMostOfEach(ctx, allowed)
	case k < 74:
		a.use(ctx, allowed)
	case k < 78:
		a.turnOver(ctx, allowed)
	case k < 95:
		a.meddle(ctx, allowed)
	case k < 98:
		a.fix(ctx, allowed)
	default:
		a.tearDown(ctx, allowed)
	}
	if len(a.jobs) > 6 {
		a.finishJobs()
	}
}

func (a *actor) finishJobs() {
	for _, j := range a.jobs {
		if j.ev != nil {
			j.err = j.ev.Wait(a.ctx)
		}
		if a.did(j.a, j.err) && !j.write {
			a.did(j.a, differ(j.data, j.want, j.a.at))
		}
	}
	a.jobs = nil
}

func (a *actor) use(ctx context.Context, allowed []error) {
	if a.last == nil || a.choose.oneIn(2) {
		a.last = make([]*access, pick(a.choose, 1, 1, 2, 3))
		m := a.memory(0)
		for i := range a.last {
			if a.choose.oneIn(4) {
				m = a.memory(0)
			}
			a.last[i] = chooseAccess(a.choose, m, a.buffer())
		}
	}
	a.take(ctx, a.last, allowed)
}

// play runs a pattern among the other actors' leases.
func (a *actor) play(ctx context.Context, allowed []error) {
	s := scene{c: a.choose, host: a.mems[0].Load(), m: a.memory(1), far: a.memory(1), room: 3 * int64(a.size)}
	s.bufs = []*buffer{a.buffer(), a.buffer(), a.buffer()}
	p := pick(a.choose, growing, sliding, tiles, halo, enclosed, scattered, lookups)
	if a.hurry = s.m.sim != nil && a.choose.oneIn(4); a.hurry {
		p = backlog
		time.AfterFunc(3*time.Millisecond, s.m.sim.Stall(sim.Launch).Resume)
	}
	for _, as := range p(s) {
		a.take(ctx, as, allowed)
	}
	a.hurry = false
}

// turnOver runs ahead of its kernels through more blocks than fit: alone, in pairs, or only
// prefetching them.
func (a *actor) turnOver(ctx context.Context, allowed []error) {
	s := scene{c: a.choose, m: a.memory(1), far: a.memory(1), room: 2 * int64(a.size)}
	s.bufs = []*buffer{a.buffer(), a.buffer(), a.buffer(), a.buffer()}
	if a.hurry = true; s.m.sim != nil {
		stallBriefly(s.m.sim, pick(a.choose, sim.Launch, sim.Download))
		if a.faulty && a.choose.oneIn(2) {
			s.m.sim.Fail(sim.Fault{Ops: sim.Download, Late: a.choose.oneIn(2)})
		}
	}
	for as := range slices.Chunk(slices.Concat(blocks(s)...), pick(a.choose, 1, 1, 2)) {
		if a.choose.oneIn(3) {
			a.prefetch(ctx, as[0].m, as[0].a, allowed)
		} else {
			a.take(ctx, as, allowed)
		}
	}
	a.hurry = false
}

func (a *actor) prefetch(ctx context.Context, m *memory, x tracker.Access, allowed []error) {
	allowed = append(allowed, tracker.ErrBusy, tracker.ErrOutOfMemory, tracker.ErrAlignment, tracker.ErrLost)
	a.did("Prefetch", m.Prefetch(ctx, x), allowed...)
}

func (a *actor) take(ctx context.Context, as []*access, allowed []error) {
	try := a.choose.oneIn(8)
	v := verdict{allowed: append(allowed, tracker.ErrAlignment)}
	v.may(try, tracker.ErrBusy)
	v.may(try, tracker.ErrOutOfMemory)
	for i, x := range as {
		v.may(x.b.lossy && x.reads(), tracker.ErrLost)
		v.may(x.selfOverlaps() || slices.ContainsFunc(as[:i], x.clashes), tracker.ErrOverlap)
	}
	ls, err := request(ctx, a.tr, as, try)
	if !a.did(as, err, v.allowed...) {
		return
	}
	// The rest of the set goes on, as cancelling a Write on the host would lose bytes.
	var ready []*access
	var leases tracker.Leases
	for i, x := range as {
		if err := checkLayout(x, ls[i], true); err != nil { // another actor may hold the range
			a.did(x, err)
		}
		var v verdict
		v.may(x.b.lossy, tracker.ErrLost)
		if (x.m.index == 0 || x.b.lossy || a.faulty) && !a.did(as, ls[i].Wait(a.ctx), v.allowed...) {
			ls[i].Cancel()
		} else {
			ready, leases = append(ready, x), append(leases, ls[i])
		}
	}
	a.work(ready, leases)
}

// takeMostOfEach takes three quarters of every budget in one set, in any order.
func (a *actor) takeMostOfEach(ctx context.Context, allowed []error) {
	var as []*access
	first, devices := a.choose(len(a.bufs)), len(a.mems)-1
	for i := range 3 * devices {
		m, b := a.mems[1+(first+i)%devices].Load(), a.bufs[(first+i/devices)%len(a.bufs)].Load()
		as = append(as, plain(m, b, read, 0, a.size))
	}
	a.take(ctx, as, allowed)
}

// work reads, then writes, then ends the leases in one of several ways.
func (a *actor) work(as []*access, ls tracker.Leases) {
	last := make([]device.Event, len(as))
	start := func(i int, t touch) {
		x := as[i]
		t.offsets = offsets(ls[i], x)
		j := &job{touch: t, a: x, want: x.b.values(x.at)}
		j.ev, j.err = x.m.start(x.b.Buffer, ls[i], t)
		a.jobs, last[i] = append(a.jobs, j), j.ev
	}
	for i, x := range as {
		if x.reads() {
			if x.b.worst(x.at) == lost {
				a.did(as, errors.New("aborted bytes were granted for reading"))
			}
			start(i, touch{data: make([]byte, len(x.at))})
		}
	}
	aborts := !a.hurry && a.choose.oneIn(8)
	for i, x := range as {
		if x.writes() {
			data := stamp(x.at, int(a.serial.Add(1)))
			start(i, touch{data: data, write: true})
			if x.b.write(x.at, data, 0, sound); aborts && x.b.lossy {
				x.b.lose(x.at, false)
			}
		}
	}
	if aborts || !a.hurry && a.choose.oneIn(2) {
		a.finishJobs()
		clear(last)
	}
	for i, x := range as {
		if aborts && x.b.lossy {
			ls[i].Abort()
		} else {
			ls[i].ReleaseAfter(last[i])
		}
	}
}

// meddle moves bytes about without changing them.
func (a *actor) meddle(ctx context.Context, allowed []error) {
	m, b := a.memory(1), a.buffer()
	lo, hi := a.choose.span(a.size)
	switch a.choose(7) {
	case 0:
		a.did("Evict", m.Evict(ctx, b.Buffer), append(allowed, tracker.ErrBusy)...)
	case 1:
		a.prefetch(ctx, a.memory(0), b.Read(lo, hi), allowed)
	case 2:
		a.did("Hint", m.Hint(b.Read(lo, hi), int64(a.choose(5))), allowed...)
		a.did("SetPriority", b.SetPriority(choosePriority(a.choose)), allowed...)
	case 3:
		a.did("Trim", m.Trim(ctx), allowed...)
	case 4:
		if b.lossy {
			a.did("Discard", b.Discard(ctx, lo, hi), allowed...)
		}
	case 5:
		if a.faulty && a.choose.oneIn(2) {
			m.sim.Fail(sim.Fault{Ops: trackerOps, Skip: a.choose(4), Late: a.choose.oneIn(2)})
		} else if m.sim != nil {
			stallBriefly(m.sim, sim.AnyOp)
		}
	default:
		extents, err := b.Where(lo, hi)
		if a.did("Where", err, allowed...) && (extents[0].Lo != lo || extents[len(extents)-1].Hi != hi) {
			a.did("Where", fmt.Errorf("%+v does not cover [%d,%d)", extents, lo, hi))
		}
		m.Stats()
	}
}

// meddleBelow is meddle for the host and the disk.
func (a *actor) meddleBelow(ctx context.Context, allowed []error) {
	host, b := a.tr.Host(), a.buffer()
	switch k := a.choose(6); {
	case k == 0:
		a.diskFault.Store(a.faulty)
	case k == 1 || a.cfg.HostRoom == 0:
		a.did("Flush", b.Flush(ctx), allowed...)
	case k == 2:
		a.did("Hint", host.Hint(b.Read(0, a.size), evict.Never), allowed...)
		a.did("Trim", host.Trim(ctx), allowed...)
	case k == 3 && a.fixing.TryLock():
		defer a.fixing.Unlock()
		a.did("SetBudget", host.SetBudget(ctx, a.cfg.hostBudget()-int64(a.size)), append(allowed, tracker.ErrOutOfMemory)...)
		a.did("SetBudget", host.SetBudget(a.ctx, a.cfg.hostBudget()))
	default:
		a.did("Evict", host.Evict(ctx, b.Buffer), allowed...)
	}
}

// fix takes up to one buffer's size out of a budget for a moment.
func (a *actor) fix(ctx context.Context, allowed []error) {
	if !a.fixing.TryLock() {
		return
	}
	defer a.fixing.Unlock()
	m, b := a.memory(1), a.buffer()
	lo, hi := a.choose.span(a.size)
	kind := a.choose(4)
	if a.pinning {
		kind = 2
	}
	switch kind {
	case 0:
		var v verdict
		v.may(b.lossy, tracker.ErrLost)
		h, err := m.Hold(ctx, b.Read(lo, hi), pick(a.choose, 0, tracker.Weak))
		if a.did("Hold", err, slices.Concat(allowed, v.allowed, []error{tracker.ErrBusy})...) {
			a.use(ctx, allowed)
			err = h.Release(ctx, pick(a.choose, 0, tracker.Drop, tracker.WriteBack))
			if !a.did("Hold.Release", err, append(v.allowed, allowed...)...) {
				a.did("Hold.Release again", h.Release(a.ctx))
			}
		}
	case 1:
		if block, err := m.Alloc(ctx, int64(hi-lo)); a.did("Alloc", err, allowed...) {
			a.did("Free", block.Free())
		}
	case 2:
		var v verdict
		v.may(m.Device().Info().Granularity > m.Stats().Budget, tracker.ErrOutOfMemory) // a pin takes whole units
		if a.did("Pin", m.Pin(ctx, b.Buffer), append(v.allowed, allowed...)...) {
			a.use(ctx, allowed)
			// A teardown that refuses the Unpin may yet step back, and leave the pin.
			a.ending.Lock()
			defer a.ending.Unlock()
			a.did("Unpin", m.Unpin(a.ctx, b.Buffer), tracker.ErrClosed, tracker.ErrNotFound)
		}
	default:
		if a.cfg.SharedBudget || a.cfg.BudgetDir != "" {
			return
		}
		a.ending.Lock()
		defer a.ending.Unlock()
		a.did("SetBudget", m.SetBudget(ctx, a.cfg.Budget-int64(a.size)), allowed...)
		a.did("SetBudget", m.SetBudget(a.ctx, a.cfg.Budget), tracker.ErrClosed)
	}
}

func (a *actor) tearDown(ctx context.Context, allowed []error) {
	if !a.ending.TryRLock() {
		return
	}
	defer a.ending.RUnlock()
	if a.choose.oneIn(3) {
		m := a.memory(1)
		if a.cfg.OnDevice && m.index == 1 {
			return // it is a home
		}
		if a.did("Detach", m.Detach(ctx), allowed...) && !m.replaced.Swap(true) {
			a.attach(m.index, m.user)
		}
		return
	}
	i := a.choose(len(a.bufs))
	if b := a.bufs[i].Load(); a.did("Unregister", b.Unregister(ctx), allowed...) && !b.replaced.Swap(true) {
		a.checkSlice(b)
		a.register(i)
	}
}
