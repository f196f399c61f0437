package evict

import (
	"math"

	"github.com/google/btree"
)

// A ranker orders the replicas of one priority. It is told only of replicas that exist.
type ranker interface {
	add(id ID, n *node, budget int64)
	use(u Use, n *node)
	hint(h Hint, n *node)
	remove(r Removal, n *node)
	victims(yield func(ID) bool) (more bool)

	// reset makes it as new, with its clock at the given time.
	reset(clock int64)
	// trim gives up the memory that it needed for more replicas than it has.
	trim()
}

// A level is the replicas of one priority.
type level struct {
	priority int
	ranker   ranker
	table    *table // the ranker's
}

// levels is a Policy that gives each priority in use a ranker of its own. Each learns the
// room that the others leave it from its own evictions.
//
// Rejected: one ranker with a queue for each priority. It would protect a share of the
// whole memory, of which a low priority may get only a sliver.
type levels struct {
	store
	newRanker func(*store) (ranker, *table)

	order *btree.BTreeG[keyedLevel] // those with replicas, or else the last that had any
	sole  *level                    // if order has just one, which then needs no search

	// Replicas that were added to a sole level are not listed by ID, which spares a cache
	// miss. They are all in base: another level becomes sole only once that one is empty.
	base *level
	of   []*level // by ID

	spare []*level

	// clock is the latest of the clocks of the levels that have gone. A new level starts
	// there, so that the ghosts of an earlier one lie in its past.
	clock int64
}

type keyedLevel struct {
	priority int
	level    *level
}

func newLevels(newRanker func(*store) (ranker, *table)) *levels {
	const degree = 8
	less := func(a, b keyedLevel) bool { return a.priority < b.priority }
	return &levels{newRanker: newRanker, order: btree.NewG(degree, less)}
}

// levelOf returns the level of a replica that exists.
func (p *levels) levelOf(id ID, n *node) *level {
	if !n.listed {
		return p.base
	}
	return p.of[id]
}

// open returns the level of a priority, which it makes if there is none.
func (p *levels) open(priority int) *level {
	if found, ok := p.order.Get(keyedLevel{priority: priority}); ok {
		return found.level
	}
	if p.sole != nil && p.sole.table.count == 0 {
		p.retire(p.sole)
	} else if p.sole != nil {
		p.sole.ranker.trim()
	}
	var l *level
	if n := len(p.spare); n > 0 {
		l, p.spare = p.spare[n-1], p.spare[:n-1]
	} else {
		l = new(level)
		l.ranker, l.table = p.newRanker(&p.store)
	}
	l.priority = priority
	l.ranker.reset(p.clock)
	p.order.ReplaceOrInsert(keyedLevel{priority, l})
	p.recount()
	return l
}

// retire drops an empty level.
func (p *levels) retire(l *level) {
	l.ranker.trim()
	p.clock, p.spare = max(p.clock, l.table.clock), append(p.spare, l)
	p.order.Delete(keyedLevel{priority: l.priority})
	p.recount()
}

func (p *levels) recount() {
	if p.sole = nil; p.order.Len() == 1 {
		p.sole = p.from(math.MinInt)
		p.base = p.sole
	}
}

// from returns the lowest level of at least the given priority, or nil.
func (p *levels) from(priority int) (l *level) {
	p.order.AscendGreaterOrEqual(keyedLevel{priority: priority}, func(found keyedLevel) bool {
		l = found.level
		return false
	})
	return l
}

func (p *levels) Add(e Entry) {
	if p.find(e.ID) != nil {
		p.Remove(Removal{ID: e.ID})
	}
	n := p.create(&e)
	if n == nil {
		return
	}
	l := p.sole
	if l == nil || l.priority != e.Priority {
		l = p.open(e.Priority)
		if more := len(p.nodes) - len(p.of); more > 0 {
			p.of = append(p.of, make([]*level, more)...)
		}
		p.of[e.ID], n.listed = l, true
	}
	p.total, p.totalBytes = p.total+1, p.totalBytes+n.size
	l.table.count++
	l.ranker.add(e.ID, n, e.Budget)
}

func (p *levels) Use(u Use) {
	if n := p.find(u.ID); n != nil {
		p.levelOf(u.ID, n).ranker.use(u, n)
	}
}

func (p *levels) Hint(h Hint) {
	if n := p.find(h.ID); n != nil {
		p.levelOf(h.ID, n).ranker.hint(h, n)
	}
}

func (p *levels) Remove(r Removal) {
	n := p.find(r.ID)
	if n == nil {
		return
	}
	l := p.levelOf(r.ID, n)
	l.ranker.remove(r, n)
	p.total, p.totalBytes = p.total-1, p.totalBytes-n.size
	l.table.count--
	switch {
	case l == p.sole: // it keeps what it has learnt, and its memory
	case l.table.count == 0:
		p.retire(l)
	default:
		l.ranker.trim()
	}
}

func (p *levels) Victims(yield func(ID) bool) {
	switch {
	case yield == nil:
	case p.sole != nil:
		p.sole.ranker.victims(yield)
	default:
		// A search for each level, unlike one walk, survives a yield that calls Remove.
		for l := p.from(math.MinInt); l != nil && l.ranker.victims(yield) && l.priority < math.MaxInt; {
			l = p.from(l.priority + 1)
		}
	}
}
