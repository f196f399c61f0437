package coherence

import (
	"cmp"
	"slices"

	"github.com/residency/residency/evict"
	"github.com/residency/residency/internal/alloc"
	"github.com/residency/residency/internal/engine/room"
	"github.com/residency/residency/region"
)

// Replicas of one buffer may overlap on a device. After a miss, a merge keeps them from piling up,
// with no traffic on the link, no eviction for room and no wait for a lease. Without it, the
// overlapping ranges of bench/growth's TestPatterns fill the budget with copies of the same bytes.

// merging is what a buffer remembers between merges.
type merging struct {
	covered  []*Replica // a larger replica on their device has a place for all their bytes
	dropsDue int        // how many of them to look at next, so that the cost for each is constant
	merging  bool       // a merge that may copy is under way
	mergeAt  int64      // the bytes on a device at which to merge again, after a try that fell short
}

const (
	maxDepth = 8 // how many times a device may have the bytes of a new replica already
	maxDrops = 4 // how often an idle covered replica is tried; its bytes may never reach the larger one
)

// noteIfCoveredLocked lists r for dropping if by, which is on its device, has a place for
// all its bytes and more.
func (st *State) noteIfCoveredLocked(r, by *Replica) {
	if r.storage != nil && by.storage != nil && r.covered == 0 && r.holds == nil && by.rows() == nil && r.shape.Size() < by.shape.Size() && by.shape.Covers(r.shape) {
		r.covered = maxDrops
		rare := st.rareLocked()
		rare.covered = append(rare.covered, r)
		st.dropsDue += 2
	}
}

// surveyLocked looks at the replicas that g's new one overlaps. It notes those that are
// covered or are sources, and whether there are too many.
func (q *Request) surveyLocked(g *group) {
	r, st := g.replica, g.replica.st
	on, bounds := st.onLocked(r.memory), r.shape.Bounds()
	var shared int64
	for o := range on.replicas.Overlapping(r.shape) {
		theirs := o.shape.Bounds()
		common := min(o.shape.Rank(bounds.Hi)-o.shape.Rank(bounds.Lo), r.shape.Rank(theirs.Hi)-r.shape.Rank(theirs.Lo)) // at most
		st.noteIfCoveredLocked(o, r)
		if o.totals.Valid > 0 && g.first().reads() {
			if q.sources == nil {
				q.sources = map[room.Replica]int64{}
			}
			q.sources[o] += common
		}
		shared += common
	}
	g.piledUp = shared >= maxDepth*r.shape.Size() || st.twiceOverLocked(on, r.shape.Size())
}

// twiceOverLocked reports whether a device's replicas, and more bytes, take twice the
// buffer's size.
func (st *State) twiceOverLocked(on *onDevice, more int64) bool {
	return on.bytes+more >= max(2*st.buf.Size(), st.mergeAt)
}

// A Merge frees replicas that their device can do without. Its owner calls Begin, and evicts each of
// the replicas through Eviction. If Gather then asks for room and gets it, the owner evicts them
// again. End has to follow.
type Merge struct {
	st *State
	// around is a new replica that has piled up on others, whose bytes move into those that enclose
	// them. If it is nil, only covered replicas go, once the device has their bytes twice.
	around *Replica
	Async  bool // the caller must not wait for its copies

	whole    bool // all the buffer's replicas on the device take part
	replicas []*Replica
	gathered *Replica // the new replica that Gather has made, with a ref
	demote   bool     // there was no room for that
}

// Begin returns the replicas that may be able to go.
func (g *Merge) Begin() []*Replica {
	st, r := g.st, g.around
	st.mu.Lock()
	defer st.mu.Unlock()
	switch {
	case r == nil:
		n := min(len(st.covered), st.dropsDue+2)
		g.replicas = slices.Clone(st.covered[:n])
		clear(st.covered[:n])
		st.covered, st.dropsDue = st.covered[n:], 0
	case st.merging.merging || r.phase != live:
		g.around = nil
	default:
		st.rareLocked().merging.merging = true
		among := r.shape
		if g.whole = st.twiceOverLocked(st.onLocked(r.memory), 0); g.whole {
			among = st.home.shape
		}
		g.replicas = slices.DeleteFunc(st.replicasOnLocked(r.memory, among), func(o *Replica) bool { return o == r || o.table != nil })
		slices.SortFunc(g.replicas, func(a, b *Replica) int {
			return cmp.Or(cmp.Compare(a.shape.Size(), b.shape.Size()), cmp.Compare(a.serial, b.serial))
		})
	}
	return g.replicas
}

// Eviction returns the eviction of r, whose bytes go to the largest replica that encloses it.
func (g *Merge) Eviction(r *Replica) Eviction {
	e := Eviction{Replica: r, Reason: ToMerge}
	if g.around == nil {
		return e
	}
	g.st.mu.Lock()
	defer g.st.mu.Unlock()
	for o := range g.st.onLocked(r.memory).replicas.Overlapping(byteAt(r.shape.Bounds().Lo)) {
		if o != r && o.phase == live && !o.promised && o.shape.Covers(r.shape) && (e.into == nil || o.shape.Size() > e.into.shape.Size()) {
			e.into = o
		}
	}
	return e
}

// mayMergeLocked reports whether e's replica can go with no wait, and leave its bytes on the device.
func (e *Eviction) mayMergeLocked() bool {
	r, st := e.Replica, e.Replica.st
	switch {
	case r.pending != nil || st.movingLocked(r.shape) || st.awaitsWriteLocked(r.shape):
		return false
	case e.into != nil:
		return e.into.shape.Covers(r.shape) // r may have grown since that was chosen
	}
	return !st.valid.Any(r.shape, r.onlyOnDevice)
}

// Gather asks for free room for one replica around those that are left, if that is worth it, and
// returns those.
func (g *Merge) Gather() (*Lack, []*Replica) {
	st, around := g.st, g.around
	if around == nil {
		return nil, nil
	}
	st.mu.Lock()
	defer st.mu.Unlock()
	var hull region.Range
	var sum int64
	g.replicas = slices.DeleteFunc(g.replicas, func(r *Replica) bool {
		if !r.idleLocked() || !g.whole && r.shape.Size() > 2*around.shape.Size() { // where earlier ones were gathered
			return true
		}
		hull, sum = hull.Hull(r.shape.Bounds()), sum+r.shape.Size()
		return false
	})
	many := len(g.replicas) > maxDepth/2 || g.whole && st.onLocked(around.memory).bytes > st.buf.Size()*3/2
	if !many || hull.Len() >= sum {
		return nil, nil
	}
	g.demote = !g.whole
	lack := st.extraLocked(around.memory, region.Contiguous(hull), func(r *Replica) { g.gathered, g.demote = r, false })
	if lack != nil {
		lack.Reach = room.NoVictim
	}
	return lack, g.replicas
}

// End ends g. Covered replicas that are left get another try at a later miss, and those that could
// not be gathered become the next victims.
func (g *Merge) End() {
	st := g.st
	st.mu.Lock()
	defer st.mu.Unlock()
	if g.around == nil {
		for _, r := range g.replicas {
			st.keepCoveredLocked(r)
		}
		return
	}
	for i := 0; g.demote && i < len(g.replicas); i++ {
		g.around.memory.Room.Hint(g.replicas[i], evict.Never)
	}
	if g.gathered != nil {
		g.gathered.unrefLocked()
	}
	if on := st.onLocked(g.around.memory); g.whole {
		st.mergeAt = on.bytes + on.bytes/4
	}
	st.merging.merging = false
}

func (st *State) keepCoveredLocked(r *Replica) {
	switch {
	case r.phase != live || r.holds != nil:
		r.covered = 0
	case r.idleLocked():
		r.covered--
	}
	if r.covered > 0 {
		st.covered = append(st.covered, r)
	}
}

// extraLocked asks for a replica of s in m that no lease asks for. Once there is one, it calls got
// under the lock, with a ref. It returns nil if there is no hope of the room.
func (st *State) extraLocked(m *Memory, s region.Shape, got func(*Replica)) *Lack {
	return st.extraReplicaLocked(m, s.Size(), func() *Replica { return st.newReplicaLocked(m, s, 0) }, got)
}

// extraReplicaLocked is extraLocked for the replica of size bytes that plan makes.
func (st *State) extraReplicaLocked(m *Memory, size int64, plan func() *Replica, got func(*Replica)) *Lack {
	lack := &Lack{Memory: m, Optional: true}
	lack.Block.Size = size
	if m.Room.Check(&lack.Demand) != nil {
		return nil
	}
	// It is listed only once it has memory, so nobody waits for it.
	r := plan()
	install := func(block alloc.Block) error {
		st.mu.Lock()
		defer st.mu.Unlock()
		// A teardown may be past freeing replicas. That of the whole tracker still writes back to the host.
		if err := st.usable(m); err != nil && (st.Life.Ending() || m.IsDevice()) {
			return err
		}
		r.refs++
		st.addReplicaLocked(r)
		r.installLocked(block)
		got(r)
		return nil
	}
	lack.Block.Owner, lack.Then = r, func(block alloc.Block) error {
		err := install(block)
		if err != nil {
			m.Room.FreeBlock(block)
		}
		return err
	}
	return lack
}
