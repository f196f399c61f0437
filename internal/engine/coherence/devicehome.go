package coherence

import (
	"github.com/residency/residency/device"
)

// A DeviceHome is the home of a guarded buffer in one allocation on a device. Leases there use it in
// place, as they would a held range, unless they need an alignment that it lacks. The host has only
// replicas of such a buffer, as it has of a file. It is immutable.
type DeviceHome struct {
	Memory *Memory
	Mem    device.Mem
	End    func() // frees Mem; it may be called more than once
}

// OnHost reports whether b's home is the host. Otherwise a lease there needs a replica.
func (b *Buffer) OnHost() bool { return !b.OnDisk && b.Device == nil }

// AddHome lists a buffer whose home is on m, until RemoveHome.
func (m *Memory) AddHome(b *Buffer) { m.homes.Store(b.st.Load(), nil) }

// RemoveHome undoes AddHome.
func (m *Memory) RemoveHome(b *Buffer) { m.homes.Delete(b.st.Load()) }

// Homes returns the homes that are on m, which is a device.
func (m *Memory) Homes() (all []*Replica) {
	for st := range m.homes.Range {
		all = append(all, &st.(*State).home)
	}
	return all
}

// atHome reports whether g, which has been laid, lies in its buffer's home.
func (g *group) atHome() bool {
	p := g.first()
	home := &p.State.home
	return p.mem == home.memory && (p.q.Purpose == ForLock || g.alignedIn(home.shape, 0))
}

// atHome reports whether a lease of t alone would lie in its buffer's home.
func (t *Target) atHome() bool {
	aligned := t.flags&Unaligned != 0 || t.src.list() != nil || t.Shape.Bounds().Lo&(t.mem.Info.Align-1) == 0
	return t.mem == t.State.home.memory && aligned
}
