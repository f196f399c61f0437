package fuzz

import (
	"slices"

	"github.com/residency/residency/internal/engine"

	"github.com/residency/residency/device"
	"github.com/residency/residency/tracker"
)

// smallCard is a capacity that holds every small budget, and that is cheap to fill.
const smallCard = 16 << 10

// A card tells the tracker's part of a device's memory from what the test takes, as
// another program or as the owner of adopted memory.
type card struct {
	outside     int64        // bytes that the test has now
	mostOutside int64        // and the most since the last check
	peak        int64        // the device's, at the last check
	foreign     []device.Mem // the other program's
}

func (m *memory) unit() int64 { return max(1, m.dev.Info().Granularity) }

func (m *memory) wholeUnits(n int64) int64 { return roundUp(n, m.unit()) }

// ceiling is the most that the driver can give the tracker.
func (m *memory) ceiling() int64 { return m.dev.Info().Capacity - m.outside }

func (m *memory) crowded() bool { return m.ceiling() < m.wholeUnits(m.budget) }

// allocOutside returns nil if the device is full, or at a fault.
func (w *world) allocOutside(m *memory, size int64) device.Mem {
	var v verdict
	v.may(w.Sim.Capacity != 0, device.ErrOutOfMemory)
	mem, err := m.dev.Alloc(device.Allocation{Size: size})
	if !w.did(err, v.allowed...) {
		return nil
	}
	m.outside += m.wholeUnits(size)
	m.mostOutside = max(m.mostOutside, m.outside)
	return mem
}

func (w *world) freeOutside(m *memory, mem device.Mem) {
	m.outside -= m.wholeUnits(mem.Size())
	w.did(m.dev.Free(mem))
}

// checkCard holds the budget to the device's own count.
func (w *world) checkCard(m *memory) {
	c := m.sim.Counters()
	if c.Peak > m.peak && c.Peak-m.mostOutside > m.wholeUnits(m.highest) || c.Allocated-m.outside > m.wholeUnits(m.budget) {
		w.fail("m%d is over its budget of %d, as the test has only %d B: %+v", m.index, m.budget, m.outside, c)
	}
	m.peak, m.mostOutside = c.Peak, m.outside
}

// otherProgram takes nearly all that a small card has free, or gives it back.
func (w *world) otherProgram() {
	m := w.device()
	if m.sim == nil || w.Sim.Capacity == 0 {
		return
	}
	if len(m.foreign) > 0 && w.choose.oneIn(2) {
		w.leaveCard(m)
		return
	}
	spare := m.wholeUnits(pick[int64](w.choose, 256, 0, 100, 512))
	w.note("another program leaves %d B of m%d", spare, m.index)
	for {
		size := min(smallCard-m.sim.Counters().Allocated-spare, m.dev.Info().MaxAlloc)
		if size <= 0 {
			break
		}
		mem := w.allocOutside(m, size)
		if mem == nil {
			break
		}
		m.foreign = append(m.foreign, mem)
	}
	w.askTooMuch(m)
}

func (w *world) leaveCard(m *memory) {
	w.note("the other program leaves m%d", m.index)
	for _, mem := range m.foreign {
		w.freeOutside(m, mem)
	}
	m.foreign = nil
}

// askTooMuch asks for a set that is just more than the card has left. The refusal
// must neither keep a replica nor drop one.
func (w *world) askTooMuch(m *memory) {
	if w.faulty || w.Debug || slices.ContainsFunc(w.holds, func(h *hold) bool { return h.a.m == m }) {
		return
	}
	w.quiesce()
	w.settle()
	var as []*access
	left, piece := m.ceiling(), pick(w.choose, 128, 1024, 256)
	for _, b := range w.bufs {
		for lo := 0; lo < b.Len() && left >= 0 && !b.readOnly; lo += piece {
			a := plain(m, b, write, lo, min(lo+piece, b.Len()))
			as, left = append(as, a), left-a.extent()
		}
	}
	if left >= 0 {
		return
	}
	(*engine.Tracker)(w.tr).AwaitJobs() // earlier prefetches and evictions may still be under way
	before, valid := m.Stats(), map[*buffer][]places{}
	for _, b := range w.bufs {
		valid[b] = w.where(b)
	}
	w.note("acquire %v", as)
	if _, err := request(w.ctx, w.tr, as, w.choose.oneIn(2)); w.did(err, tracker.ErrOutOfMemory) {
		w.fail("the set was granted, though m%d has only %d B", m.index, m.ceiling())
	}
	if s := m.Stats(); s.Idle+s.Leased > before.Idle+before.Leased {
		w.fail("the refusal changed %+v to %+v", before.Usage, s.Usage)
	}
	for _, b := range w.bufs {
		for i, in := range w.where(b) {
			if valid[b][i]&^in != 0 {
				w.fail("the refusal dropped byte %d of b%d", i, b.ID())
			}
		}
	}
}
