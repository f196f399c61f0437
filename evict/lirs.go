package evict

import (
	"math"
)

// New returns the default policy, a variant of LIRS. It keeps an even part of a loop
// that does not fit and keeps a working set through a scan, but turns into LRU
// while LRU would do better. It prefers to keep replicas that are dirty, small
// or often used, and remembers a few evicted keys for each replica.
//
// Lower priorities come first, and each priority is ranked by itself. Within one,
// replicas marked Never are the best victims, then those with no hint, then those
// with a known next use, farthest first.
//
// A call takes amortised constant time, or logarithmic time for a replica with a
// known next use or when there are several priorities. With one priority it
// allocates only when there are more replicas than ever.
func New() Policy {
	shared := new(ghosts)
	return newLevels(func(s *store) (ranker, *table) {
		p := &lirs{table: table{store: s}, ghosts: shared}
		return p, &p.table
	})
}

// lirs splits replicas as LIRS does (Jiang and Zhang, 2002). Hot ones are
// protected; cold ones are evicted first, least recently used first. A replica
// turns hot when it is used again, resident or as a ghost, after a shorter gap
// than the stalest hot replica has now been idle, and that one turns cold. In a
// loop no gap is shorter, so the hot set stays put. Stamps stand in for the LIRS
// stack, which needs pruning and a node for each ghost.
//
// Four things are added, and loop.go evens out what a loop keeps.
//
// A trial. The replicas that first fill the memory are hot only because they
// came first. Until they are used again, a newcomer that is much larger
// may take their place: it is likely the start of other work, of which the cold
// part could keep little. One of their own size may not, as it may be the rest
// of their loop.
//
// Weight. Idle time counts half for each of: dirty, since eviction costs a
// second copy; small, since a copy has a fixed cost; and often used. Each weight
// has a hot queue, so the stalest replica is one of a few heads. Cold replicas
// are not weighed, so that with everything cold the policy is exactly LRU.
//
// Regret. A shadow tells whether LRU would have hit. The cold share of the room
// grows with each miss that LRU would have hit, and shrinks with each hit that
// LRU would have missed.
//
// A margin. Leased or large replicas can leave too little cold to evict. The hot
// victim is then the very one that a loop needs next, and so on round the loop.
// So each hot eviction widens the cold part, and the effect slowly wears off.
//
// Rejected: plain LIRS can miss twice as often as LRU on a moving window or a
// sweep to and fro, and adapting it by ghost hits alone, as CLOCK-Pro does,
// still loses the sweep. ARC and 2Q forget a key before a long loop returns to
// it. TinyLFU refuses newcomers, but a replica must be admitted to be used.
// GreedyDual needs a heap and is LRU on a loop of equal replicas.
type lirs struct {
	table
	ghosts *ghosts // of every priority
	loop   loop
	shadow shadow // has a use for each tick of table.clock

	bytes, hotBytes int64 // hinted replicas included
	trialBytes      int64 // of the hot

	// room is the bytes that fit. Once the memory has been full it is what was
	// seen to fit, since replicas do not get all of the budget.
	room     int64
	wasFull  bool
	evicting bool  // since the last Add
	others   int64 // the bytes of other priorities at the last eviction

	coldShare float64 // of room
	margin    float64 // bytes

	lastAdds [burst]int64 // their stamps, oldest first
}

// Indices of table.queues.
const (
	cold = 0
	hot  = 1 // plus the weight
)

const (
	weights = 4

	firstColdShare = 1.0 / 10
	minColdShare   = 1.0 / 100
	maxColdShare   = 15.0 / 16 // some stay hot, or a loop would go unnoticed

	// Uses of a replica within this many misses of each other are one piece of
	// work, such as a read and then a write, and do not make it hot.
	burst = 4

	smallShare = 4 // small is under this fraction of the mean size
	oftenUses  = 3 // often is this many uses since it turned hot

	// A newcomer beats a trial if it is this many times the mean size. With less, the ordinary
	// members of a mixed workload do, and more bytes move: bench's TestBytesMovedAgainstLRU.
	trialShare = 8
)

// Bits of node.flags.
const (
	dirty = 1 << iota
	small
	onTrial
	looping // its latest use came after a long gap
	oneUse  // the bits from here up count uses while hot
)

func weight(flags uint8) uint8 {
	return flags&dirty + flags&small/small + flags/oneUse/oftenUses
}

// staleness is idle time over two to the weight, scaled to stay an integer.
func staleness(idle int64, weight uint8) int64 { return (idle + 1) << (weights - 1 - weight) }

func (p *lirs) reset(clock int64) {
	*p = lirs{table: p.table, ghosts: p.ghosts, shadow: shadow{ring: p.shadow.ring, first: clock, next: clock}, coldShare: firstColdShare}
	p.table.reset(clock)
	for i := range p.lastAdds {
		p.lastAdds[i] = clock
	}
}

func (p *lirs) trim() {
	p.table.trim()
	p.shadow.trim(p.shadowUses())
}

// shadowUses returns how many uses the shadow should cover. A level with few replicas gets
// the minimum only in proportion to them, since there may be a level for each replica.
func (p *lirs) shadowUses() int {
	if p.count == p.total {
		return max(p.count*shadowPerReplica, minShadow)
	}
	return max(p.count*shadowPerReplica, min(p.count*smallShadowPerReplica, minShadow))
}

func (p *lirs) add(id ID, n *node, budget int64) {
	p.bytes += n.size
	if !p.wasFull || p.room > budget {
		p.room = budget
	}
	p.room = max(p.room, p.bytes, 1)
	p.evicting = false
	p.ghosts.fit(p.total)
	p.shadow.fit(p.shadowUses())
	if n.size*smallShare*int64(p.count) < p.bytes {
		n.flags |= small
	}

	if g, known := p.ghosts.take(n.key); known {
		gap := int64(uint32(p.clock) - g.stamp)
		if gap < int64(p.count) {
			p.loop.disturb()
		}
		if p.shadow.take(p.clock - gap) {
			p.regret(n.size)
		}
		p.readmit(id, gap, n.flags|g.flags&dirty, true) // it will likely be written again
	} else {
		p.admit(id, p.beatsTrial(n))
		p.loop.count(n)
		p.loop.disturb()
	}
	if !p.wasFull && n.queue != cold {
		n.flags |= onTrial
		p.trialBytes += n.size
	}
	for i := range burst - 1 {
		p.lastAdds[i] = p.lastAdds[i+1]
	}
	p.lastAdds[burst-1] = n.stamp
}

func (p *lirs) use(u Use, n *node) {
	n.flags &^= dirty
	if u.Dirty {
		n.flags |= dirty
	}
	if u.Count <= 0 {
		p.reweigh(u.ID)
		return
	}

	if n.flags&looping != 0 && (u.Count > 1 || p.clock-n.stamp < int64(p.count)) {
		p.loop.disturb()
	}
	n.flags &^= looping
	if !p.shadow.take(n.stamp) && !p.shadow.short {
		p.regret(-n.size)
	}
	p.detach(n)
	if n.queue == cold {
		p.readmit(u.ID, p.clock-n.stamp, n.flags, n.stamp < p.lastAdds[0])
		return
	}
	p.endTrial(n)
	// A batch counts once: its hits may all be one piece of work.
	if n.flags/oneUse < oftenUses {
		n.flags += oneUse
	}
	gap := p.clock - n.stamp
	long := gap >= int64(p.count)
	if long {
		n.flags |= looping
	}
	if long && p.loop.includes(gap) && p.wasFull {
		p.spread(u.ID)
	} else {
		p.shadow.add(n.size, p.room)
		p.touch(u.ID, hot+weight(n.flags))
	}
	if long {
		p.loop.count(n)
	}
}

// reweigh moves a hot replica to the queue for its flags.
func (p *lirs) reweigh(id ID) {
	n := &p.nodes[id]
	switch queue := hot + weight(n.flags); {
	case n.queue == cold || n.queue == queue:
	case n.place != unhinted:
		n.queue = queue
	default:
		p.detach(n)
		n.queue = queue
		p.restore(id)
	}
}

// regret moves bytes of the room from the hot part to the cold.
func (p *lirs) regret(bytes int64) {
	p.coldShare = min(max(p.coldShare+float64(bytes)/float64(p.room), minColdShare), maxColdShare)
}

// readmit is admit for a replica that was last used a gap ago, and that has those flags.
func (p *lirs) readmit(id ID, gap int64, flags uint8, mayPromote bool) {
	n, long := &p.nodes[id], gap >= int64(p.count)
	if long {
		n.flags |= looping
	}
	if long && p.loop.includes(gap) && !p.clearlyBeatsHot(gap, flags) {
		p.loop.streams = flags & (dirty | small)
		p.spread(id)
	} else {
		p.admit(id, mayPromote && p.beatsHot(gap, flags))
	}
	if long {
		p.loop.count(n)
	}
}

// clearlyBeatsHot is beatsHot for a gap that may be longer by chance, as those of one loop are.
func (p *lirs) clearlyBeatsHot(gap int64, flags uint8) bool {
	id, most := p.stalest(p.hotHeads())
	return id != none && staleness(gap+gap/gapSlack, weight(flags)) < most
}

// admit records a use of a detached replica that is not hot. It turns hot if it
// is promoted or there is room to spare.
func (p *lirs) admit(id ID, promote bool) {
	n := &p.nodes[id]
	limit := p.hotLimit()
	p.shadow.add(n.size, p.room)
	if promote || n.size <= limit-p.hotBytes {
		p.hotBytes += n.size
		p.touch(id, hot+weight(n.flags))
	} else {
		p.touch(id, cold)
	}

	for p.hotBytes > limit {
		id, _ := p.stalest(p.hotHeads())
		if id == none {
			return
		}
		n := &p.nodes[id]
		p.detach(n)
		p.endTrial(n)
		p.hotBytes -= n.size
		n.queue = cold
		n.flags %= oneUse
		p.restore(id)
	}
}

// hotLimit returns how many bytes may be hot.
func (p *lirs) hotLimit() int64 {
	room, mean := float64(p.room), float64(p.bytes)/float64(p.count)
	return p.room - int64(min(max(p.coldShare*room, mean+p.margin), room, math.MaxInt64/2))
}

// beatsTrial reports whether a newcomer turns hot in place of replicas that are on trial.
func (p *lirs) beatsTrial(n *node) bool {
	return n.size/trialShare >= p.bytes/int64(p.count) && n.size <= p.hotLimit()-p.hotBytes+p.trialBytes
}

func (p *lirs) endTrial(n *node) {
	if n.flags&onTrial != 0 {
		n.flags &^= onTrial
		p.trialBytes -= n.size
	}
}

// beatsHot reports whether a gap between uses earns a place among the hot.
func (p *lirs) beatsHot(gap int64, flags uint8) bool {
	id, most := p.stalest(p.hotHeads())
	return id == none || staleness(gap, weight(flags)) < most
}

func (p *lirs) hotHeads() (heads [weights]ID) {
	for w := range heads {
		heads[w] = p.queues[hot+w].head
	}
	return heads
}

// stalest picks among one replica, or none, of each weight.
func (p *lirs) stalest(ids [weights]ID) (best ID, most int64) {
	best = none
	for w, id := range ids {
		if id == none {
			continue
		}
		if s := staleness(p.clock-p.nodes[id].stamp, uint8(w)); best == none || s > most {
			best, most = id, s
		}
	}
	return best, most
}

func (p *lirs) remove(r Removal, n *node) {
	if r.Evicted {
		p.learnRoom(n)
		p.ghosts.put(n.key, ghost{flags: n.flags, stamp: uint32(n.stamp)})
	} else {
		p.shadow.take(n.stamp)
	}
	p.detach(n)
	p.endTrial(n)
	p.bytes -= n.size
	if n.queue != cold {
		p.hotBytes -= n.size
	}
}

// learnRoom updates room and margin from an eviction.
func (p *lirs) learnRoom(victim *node) {
	// What other priorities have taken is gone for certain, and the hot replicas that it
	// cost are no sign of a narrow margin.
	others := p.totalBytes - p.bytes
	if taken := others - p.others; taken > 0 {
		p.room = max(p.room-taken, p.bytes, 1)
		p.margin = max(p.margin-float64(taken), 0)
	}
	p.others = others

	switch {
	case !p.wasFull:
		p.room = max(p.bytes, 1)
	case !p.evicting:
		// Slowly, because with mixed sizes a full memory's bytes go up and down.
		p.room = max(p.room-(p.room-p.bytes)/16, 1)
	}
	p.wasFull, p.evicting = true, true

	step, turnovers := float64(victim.size), 4 // for which the margin lasts
	if p.loop.runs() {
		step, turnovers = step/loopMargin, turnovers/loopMargin
	}
	switch {
	case victim.queue != cold && (victim.place == unhinted || victim.place == hintedNext && p.loop.runs()):
		p.margin = min(p.margin+step, float64(p.room))
	case p.margin < 1:
		p.margin = 0
	default:
		p.margin -= p.margin / float64(turnovers*(p.count+16))
	}
}

func (p *lirs) victims(yield func(ID) bool) bool {
	if !p.walk(p.never, yield) || !p.walk(p.queues[cold], yield) {
		return false
	}
	inLoop := p.loop.runs()
	if inLoop && !p.walkLoop(yield) {
		return false
	}
	next := p.hotHeads()
	for id, _ := p.stalest(next); id != none; id, _ = p.stalest(next) {
		n := &p.nodes[id]
		next[n.queue-hot] = n.next
		if (!inLoop || !p.loop.mayStream(n)) && !yield(id) {
			return false
		}
	}
	return p.known.walk(yield)
}
