package coherence

import (
	"cmp"
	"math"
	"slices"

	"github.com/residency/residency/internal/alloc"
	"github.com/residency/residency/internal/engine/room"
	"github.com/residency/residency/internal/recycle"
)

// An allocation is the part of a request that gives planned replicas their memory. Nobody else
// changes a replica while it is planned, so only the installing needs a lock.
type allocation struct {
	todo   []*group // that were planned, by memory
	next   int      // the first of them that has had no demand
	end    int      // of those in the memory of the latest demand
	total  int      // how many that memory has
	left   int64    // the aligned bytes of those that have had no demand
	block  []*group // those that the latest demand is for
	demand room.Demand
	margin room.Margin           // of a prefetch, which has one group
	refers map[room.Replica]bool // nil until needed
	misses int                   // zero until needed

	receiveFunc func(alloc.Block) error

	sources   map[room.Replica]int64 // the bytes that the new replicas may get from each
	Allocated []*Replica             // the replicas that got memory, in any attempt
	extended  []extension            // likewise for those that grew
}

func (a *allocation) resetAllocation() {
	a.sources, a.extended, a.margin = nil, nil, room.Margin{}
	if a.block == nil { // it has made no demand
		return
	}
	a.todo, a.Allocated, a.refers, a.block = recycle.Emptied(a.todo[:cap(a.todo)]), recycle.Emptied(a.Allocated), nil, nil
	a.demand.Reset()
}

// A set with this many new replicas, of at most this size, puts them one after another in runs.
// Otherwise each would cross the link in a copy of its own: TestAMissOfManyRowsIsOneCopyAndLittleHeap.
const (
	minRunReplicas = 8
	maxRunReplica  = 256 << 10
	maxRun         = 64 << 20
)

// maxHeirs is the most new replicas of an Async set that are promised blocks. Each promise writes
// back by itself, so a larger set is quicker if it waits, and its victims go in one batch.
const maxHeirs = 64

// listPlanned lists the groups to allocate for, and reports whether there are any.
func (q *Request) listPlanned() bool {
	q.todo, q.next, q.end = q.todo[:0], 0, 0
	for _, g := range q.groups {
		if g.planned {
			q.todo = append(q.todo, g)
		}
	}
	// Shared budgets go by name, so that two sets cannot wait for each other.
	byBudget := func(a, b *group) int {
		x, y := a.replica.memory, b.replica.memory
		if x == y {
			return 0
		}
		return cmp.Or(cmp.Compare(x.Room.Share().Name(), y.Room.Share().Name()), BySerial(x, y))
	}
	if !slices.IsSortedFunc(q.todo, byBudget) {
		slices.SortStableFunc(q.todo, byBudget)
	}
	return len(q.todo) > 0
}

// NextDemand returns the demand for the next block, or nil once all have been met.
func (q *Request) NextDemand() (*Memory, *room.Demand) {
	todo := q.todo[q.next:]
	if len(todo) == 0 {
		return nil, nil
	}
	g, m := todo[0], todo[0].replica.memory
	if q.next == q.end {
		q.total, q.left = 0, 0
		for ; q.total < len(todo) && todo[q.total].replica.memory == m; q.total++ {
			q.left += m.Room.Aligned(todo[q.total].replica.size())
		}
		q.end = q.next + q.total
	}
	d := &q.demand
	if q.block != nil {
		d.Reset()
	}
	d.Asker, d.Set, d.Spare, d.Prefetch, d.Then = &q.Asker, q, !q.Exact, q.Purpose == ForPrefetch, q.receiver()
	q.block = q.todo[q.next:][:q.shapeBlock(m.Room, q.todo[q.next:q.end])]
	q.next += len(q.block)
	q.left -= m.Room.Aligned(d.Block.Size)
	d.Margin, d.More, d.Heir = q.margin, q.left, len(q.block) == 1 && g.async && g.seats == nil && q.total <= maxHeirs
	q.refers, q.misses = nil, 0
	return m, d
}

// shapeBlock says in q.demand what block to allocate, and returns how many of groups lie in it.
func (q *Request) shapeBlock(in *room.Room, groups []*group) (count int) {
	g, req := groups[0], &q.demand.Block
	req.Size, req.Owner, count = g.replica.size(), g.replica, 1
	extend := func(limit int64) {
		for size := in.Aligned(req.Size); count < len(groups) && groups[count].growth == nil; count++ {
			size += in.Aligned(groups[count].replica.size())
			if size > limit {
				break
			}
			req.Size, req.Divisible = size, true
		}
	}
	switch {
	case q.Purpose == ForHold:
		req.Placement = alloc.Lasting
	case (q.Exact || g.passes) && !in.Pool.HasUnits():
		req.Placement = alloc.Alone
	case q.Exact || g.passes: // only one block for all wastes nothing of the driver's units
		req.Placement = alloc.Snug
		extend(in.Info.MaxAlloc)
		if count < q.total { // in a gap, it could keep a chunk from the others
			req.Placement = alloc.Lasting
		}
	case g.growth != nil:
		req.Headroom, req.MinHeadroom, req.Final = g.growth.headroom, g.growth.least, g.growth.final
		if req.MinHeadroom > 0 {
			q.demand.Cold = room.Cold{Before: g.growth.coldAt, Priority: math.MaxInt}
		}
	case q.total >= minRunReplicas && req.Size <= maxRunReplica && in.Pool.Divides():
		extend(min(in.Pool.Longest(), maxRun))
	}
	return count
}

// receiver returns q.receive, without allocating it for each call that reuses q.
func (q *Request) receiver() func(alloc.Block) error {
	if q.receiveFunc == nil {
		q.receiveFunc = q.receive
	}
	return q.receiveFunc
}

// receive makes the planned replicas of the demand live in block.
func (q *Request) receive(block alloc.Block) error {
	groups, blocks := q.block, []alloc.Block{block}
	m := groups[0].replica.memory
	if len(groups) > 1 {
		pieces := make([]alloc.Piece, len(groups))
		for i, g := range groups {
			pieces[i] = alloc.Piece{Size: g.replica.size(), Owner: g.replica}
		}
		blocks = block.Split(pieces)
	}
	for i := 0; i < len(groups); {
		st := groups[i].replica.st
		st.mu.Lock()
		err := st.usable(m) // under the lock, so that a teardown sees the replicas or they are refused
		for ; err == nil && i < len(groups) && groups[i].replica.st == st; i++ {
			q.installLocked(groups[i], blocks[i])
		}
		st.mu.Unlock()
		if err != nil {
			for _, b := range blocks[i:] {
				m.Room.FreeBlock(b)
			}
			return err
		}
	}
	return nil
}

// installLocked makes g's planned replica live.
func (q *Request) installLocked(g *group, block alloc.Block) {
	r := g.replica
	r.installLocked(block)
	r.setAwaitedLocked(g.passes) // so that each of its leases is counted as a passer's
	r.lasting = r.lasting || q.Purpose == ForHold
	g.planned, q.Allocated = false, append(q.Allocated, r)
	g.markMissed()
}

// LetGo drops q's references and plans, so that it holds nothing while it waits. Unless it is nil,
// short is why. If q could avoid that by taking no spare room, it becomes exact and reports true.
func (q *Request) LetGo(short *room.Shortage) (avoids bool) {
	q.lock()
	defer q.unlock()
	if short != nil && short.Avoidable && q.excessLocked(short.Room) >= short.Excess {
		q.Exact, avoids = true, true
	}
	if q.Purpose == ForPrefetch && short != nil && short.NeedsRelease && !avoids {
		q.groups[0].skipLocked()
	}
	for _, g := range q.groups {
		if g.seats != nil {
			g.seats.refused = nil // their leases may have ended by the next attempt
		}
	}
	q.unrefLocked()
	return avoids
}

// skipLocked follows a prefetch of g that has found no room.
func (g *group) skipLocked() {
	if g.planned && g.growth == nil { // or else its acquire may use the old replica, and would not end the skip
		g.replica.memory.Room.Skip(g.replica, g.size())
	}
}

// excessLocked returns how much more of a room q refers to than it needs.
func (q *Request) excessLocked(in *room.Room) (n int64) {
	for _, g := range q.groups {
		if r := g.replica; r != nil && r.memory.Room == in && !g.mandatory {
			n += max(r.cost(), in.Aligned(r.size())) - in.Aligned(g.size())
			if r.phase != planned && !r.exact {
				n++
			}
		}
	}
	return n
}

// Refers implements room.Set.
func (q *Request) Refers(r room.Replica) bool {
	if q.refers == nil {
		q.refers = map[room.Replica]bool{}
		for _, g := range q.groups {
			if !g.planned {
				q.refers[g.replica] = true
			}
		}
	}
	return q.refers[r]
}

// Source implements room.Set.
func (q *Request) Source(r room.Replica) int64 {
	if q.sources == nil {
		return 0
	}
	return q.sources[r]
}

// Misses implements room.Set.
func (q *Request) Misses() int {
	if q.misses == 0 {
		for _, g := range q.groups {
			if g.planned || g.first().missed {
				q.misses++
			}
		}
	}
	return q.misses
}

// Need implements room.Set. It leaves out held replicas.
func (q *Request) Need(in *room.Room) (n int64) {
	for _, g := range q.groups {
		if g.first().mem.Room == in && !g.mandatory {
			n += in.Aligned(g.size())
		}
	}
	return n
}
