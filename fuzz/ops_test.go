package fuzz

import (
	"errors"
	"slices"

	"github.com/residency/residency/device"
	"github.com/residency/residency/evict"
	"github.com/residency/residency/tracker"
)

// operations is the one list that every sequential test draws from. Repeats are
// weights.
var operations = []func(*world){
	(*world).use, (*world).useSet, (*world).use, (*world).keep, (*world).use, (*world).letGo, (*world).useSet, (*world).repeat,
	(*world).stall, (*world).register, (*world).prefetch, (*world).hold, (*world).unhold, (*world).adopt, (*world).use,
	(*world).evict, (*world).settle, (*world).discard, (*world).hint, (*world).scratch, (*world).pin, (*world).useSet,
	(*world).setBudget, (*world).reattach, (*world).unregister, (*world).use, (*world).stall, (*world).letGo,
	(*world).pipeline, (*world).hold, (*world).unhold, (*world).useHeld, (*world).overlappingReads, (*world).otherProgram,
	(*world).endNestedHolds, (*world).otherProgram, (*world).turnOver, (*world).setPriority, (*world).turnOver,
}

func (w *world) step() {
	switch {
	case w.Patterns && w.choose.oneIn(3):
		pick(w.choose, longOperations...)(w)
	case w.Dir != "" && w.choose.oneIn(3):
		pick(w.choose, diskOperations...)(w)
	default:
		pick(w.choose, operations...)(w)
	}
	w.check()
}

func (w *world) register() {
	if len(w.bufs) == 4 {
		return
	}
	n, kind := pick(w.choose, 512, 256, 900, 333, 40, 1), w.choose(8)
	if w.Patterns {
		n = pick(w.choose, 2048, 1024, 3000, 900)
	} else if w.Wide {
		n = int(page)*pick(w.choose, 4, 3) + pick(w.choose, 0, 77)
	}
	b := &buffer{model: make(model, n), readOnly: kind == 7, purgeable: kind == 5 || kind == 6}
	var opts []tracker.BufferOption
	if b.readOnly {
		opts = append(opts, tracker.ReadOnly())
	}
	if b.purgeable {
		opts = append(opts, tracker.Purgeable())
	}
	priority := choosePriority(w.choose)
	opts = append(opts, tracker.Priority(priority))
	var err error
	switch {
	case kind == 2 || kind == 4 || kind == 6:
		b.Buffer, err = tracker.Allocate[byte](w.tr, n, opts...)
	case w.Dir != "" && kind != 3:
		w.serial++
		b.write(b.all(), stamp(b.all(), w.serial), onHost, sound)
		err = b.registerFile(w.tr, w.choose, w.Dir, opts...)
	default:
		w.serial++
		b.xs = stamp(b.all(), w.serial)
		b.write(b.all(), b.xs, onHost, sound)
		b.Buffer, err = tracker.Register(w.tr, b.xs, opts...)
	}
	w.ok(err)
	b.watchStore(&w.disk)
	w.note("b%d = %d B, slice %t, file %t, read-only %t, purgeable %t, priority %d", b.ID(), n, b.xs != nil, b.file != nil, b.readOnly, b.purgeable, priority)
	w.bufs = append(w.bufs, b)
}

func (w *world) accesses(n int) []*access {
	as := make([]*access, n)
	m, spread := w.memory(), n > 1 && w.choose.oneIn(3)
	for i := range as {
		if spread {
			m = w.memory()
		}
		as[i] = chooseAccess(w.choose, m, w.buffer())
	}
	return as
}

func (w *world) once(as []*access) {
	if s := w.acquire(as); s != nil {
		w.finish(s, w.ending())
	}
}

func (w *world) use()    { w.once(w.accesses(1)) }
func (w *world) useSet() { w.once(w.accesses(2 + w.choose(3))) }

// repeat comes back to the same accesses, which is how hits and stale grants arise.
func (w *world) repeat() {
	as := w.accesses(1 + w.choose(2))
	w.once(as)
	w.once(as)
	w.once([]*access{chooseAccess(w.choose, w.memory(), as[0].b)})
	w.once(as)
}

// keep leaves leases open across other operations.
func (w *world) keep() {
	if s := w.acquire(w.accesses(1 + w.choose(2))); s != nil {
		w.open = append(w.open, s)
	}
}

func (w *world) letGo() {
	if len(w.open) > 0 {
		i := w.choose(len(w.open))
		w.finish(w.open[i], w.ending())
		w.open = slices.Delete(w.open, i, i+1)
	}
}

// quiesce ends what a teardown or an eviction would wait for.
func (w *world) quiesce() {
	for len(w.open) > 0 {
		w.letGo()
	}
	for _, b := range w.blocks {
		w.note("Free a block")
		w.did(b.Free())
	}
	w.blocks = nil
}

// fetched is did for a call that may bring the bytes of a, and may find no room.
func (w *world) fetched(a *access, err error, allowed ...error) bool {
	a.b.each(a.at, func(c *cell) { c.may |= a.m.bit() })
	w.noticeLosses()
	return w.did(err, append(w.predict([]*access{a}).allowed, allowed...)...)
}

func (w *world) prefetched(a *access, allowed ...error) bool {
	w.note("Prefetch %v", a)
	if a.m.budget != ample { // the host's is zero
		allowed = append(allowed, tracker.ErrOutOfMemory)
		a.b.each(a.at, func(c *cell) { c.awaited |= a.m.bit() })
	}
	return w.fetched(a, a.m.Prefetch(w.ctx, a.a), allowed...)
}

func (w *world) prefetch() {
	a := w.accesses(1)[0]
	if w.Audit && a.mode == readWrite {
		return // it fetches as a read, which the acquire below would not
	}
	if w.prefetched(a) && w.Audit && a.reads() {
		// Let the copies end before the next acquire is charged for them.
		l, err := a.m.Acquire(w.ctx, a.a)
		if w.fetched(a, err) {
			w.ok(l.Wait(w.patient))
			l.Cancel()
		}
	}
}

func (w *world) hint() {
	a, next := chooseAccess(w.choose, w.device(), w.buffer()), pick(w.choose, evict.Never, evict.Unknown, 1, 9)
	w.note("Hint %v %d", a, next)
	w.did(a.m.Hint(a.a, next), w.predict([]*access{a}).allowed...)
}

func choosePriority(c chooser) int { return pick(c, 0, 0, 0, 1, -1, 0, 2) }

func (w *world) setPriority() {
	b, priority := w.buffer(), choosePriority(w.choose)
	w.note("b%d.SetPriority(%d)", b.ID(), priority)
	w.ok(b.SetPriority(priority))
}

func (w *world) discard() {
	b := w.buffer()
	lo, hi := w.choose.span(b.Len())
	if w.choose.oneIn(8) {
		lo = hi
	}
	if at := between(lo, hi); !b.readOnly && !b.busy(at, true) {
		w.note("b%d.Discard(%d,%d)", b.ID(), lo, hi)
		if w.did(b.Discard(w.ctx, lo, hi)) {
			b.lose(at, false)
		}
	}
}

// vacate allows m to have dropped its copies of bufs.
func vacate(m *memory, bufs ...*buffer) {
	for _, b := range bufs {
		b.each(b.all(), func(c *cell) { c.sure &^= m.bit() })
	}
}

func (w *world) evict() { w.evictFrom(w.device(), w.buffer()) }

func (w *world) evictFrom(m *memory, b *buffer) {
	w.quiesce()
	w.note("m%d.Evict(b%d)", m.index, b.ID())
	var v verdict
	here := func(h *hold) bool { return h.a.m == m && h.a.b == b }
	v.must(slices.ContainsFunc(w.holds, func(h *hold) bool { return here(h) && !h.weak }), tracker.ErrBusy)
	vacate(m, b)
	err := m.Evict(w.ctx, b.Buffer)
	if w.did(err, v.allowed...) {
		if v.refused {
			w.fail("a firm hold was evicted")
		}
		gone := m.bit() & w.soundDevices()
		b.each(b.all(), func(c *cell) { c.may, c.awaited = c.may&^gone, c.awaited&^gone })
	}
	w.endHolds(func(h *hold) bool {
		return here(h) && h.weak && (err == nil || errors.Is(err, tracker.ErrBusy) || h.gone())
	})
}

func (w *world) soundDevices() (in places) {
	for _, m := range w.mems[1:] {
		if m.dev.Err() == nil {
			in |= m.bit()
		}
	}
	return in
}

func (w *world) scratch() {
	m, size := w.device(), 1+w.choose(300)
	if w.leased(m) && m.budget != ample {
		return
	}
	w.note("m%d.Alloc(%d)", m.index, size)
	allowed := w.mayLack(m, int64(size))
	if b, err := m.Alloc(w.ctx, int64(size)); w.did(err, allowed...) {
		w.blocks = append(w.blocks, b)
	}
}

func (w *world) pin() {
	m, b := w.device(), w.buffer()
	w.quiesce()
	switch w.choose(4) {
	case 2:
		w.note("m%d.Unpin(b%d)", m.index, b.ID())
		w.did(m.Unpin(w.ctx, b.Buffer))
	case 3:
		w.note("m%d.Trim", m.index)
		w.did(m.Trim(w.ctx))
	default:
		w.note("m%d.Pin(b%d)", m.index, b.ID())
		v := verdict{allowed: w.mayLack(m, m.wholeUnits(int64(b.Len())))}
		v.may(b.readOnly && m.dev.Info().Pinning == device.PinMirrored, tracker.ErrReadOnly)
		w.did(m.Pin(w.ctx, b.Buffer), v.allowed...)
	}
}

func (w *world) setBudget() {
	if w.Audit {
		return
	}
	m, budget := w.device(), pick[int64](w.choose, 1024, 256, 600, 4096)
	w.quiesce()
	w.note("m%d.SetBudget(%d)", m.index, budget)
	var v verdict
	s := m.Stats()
	v.must(s.Held+s.Locked > budget, tracker.ErrOutOfMemory)
	v.may(m.unit() > 1 && s.Held+s.Locked > 0, tracker.ErrOutOfMemory) // they keep whole units
	if w.did(m.SetBudget(w.ctx, budget), v.allowed...) {
		if v.refused {
			w.fail("the budget is below what is held and locked: %+v", s.Usage)
		}
		m.budget, m.highest = budget, max(m.highest, budget)
	}
}

func (w *world) reattach() {
	m := w.device()
	if w.quiesce(); m.dev.Err() != nil {
		return
	}
	w.note("m%d.Detach", m.index)
	vacate(m, w.bufs...)
	// A device that is lost on the way cannot come back, so stay clear of one.
	if w.fatal {
		return
	}
	w.freeLentBlocks()
	err := m.Detach(w.ctx)
	w.endHolds(func(h *hold) bool { return h.a.m == m && (err == nil || h.gone()) })
	if w.did(err) {
		if _, err := m.Acquire(w.ctx, w.bufs[0].Read(0, 1)); !errors.Is(err, tracker.ErrClosed) {
			w.fail("a detached memory gave %v", err)
		}
		w.attach(m)
	}
}

func (w *world) unregister() {
	i := w.choose(len(w.bufs))
	b := w.bufs[i]
	w.quiesce()
	w.note("b%d.Unregister", b.ID())
	w.end(b.Unregister, b)
	if _, err := w.memory().Acquire(w.ctx, b.Read(0, 1)); !errors.Is(err, tracker.ErrClosed) {
		w.fail("an unregistered buffer gave %v", err)
	}
	w.bufs = slices.Delete(w.bufs, i, i+1)
	w.endHolds(func(h *hold) bool { return h.a.b == b })
	w.register()
}
