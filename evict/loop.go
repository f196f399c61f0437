package evict

// A loop over more than fits keeps some replicas, and streams the others. Any choice moves the same
// bytes. But LIRS by itself keeps a run of neighbours, and the link idles while kernels work through
// that run. So in a loop, each use decides again whether its replica is hot, in such a way that the hot
// bytes are always about the same share of those used. Bresenham draws a line like that.
//
// TestTheLinkStaysBusyInALoop in bench/loops measures the constants here.

const (
	// Uses are part of a loop once so many in a row have come after the same gap, to within one part
	// in gapSlack. With fewer, random uses would pass for one.
	loopScore = 6
	gapSlack  = 8

	// Any other miss cancels so many of those uses. Tiled products and stencils have a loop in them too,
	// but move more bytes if they are taken for one: TestGEMM, and TestBytesMovedAgainstLRU in bench.
	disturbance = 32

	// A replica stays as it is, hot or cold, unless that is uneven by so many times the mean size. With
	// none, each pass would stream other replicas, and the host could not cache them.
	unevenness = 1.2

	// The margin is so many times narrower in a loop, where a hot victim costs no extra miss. With no
	// margin, the oldest hot replicas would stay, as a run.
	loopMargin = 2
)

// A loop is what a ranker knows of the loop that its uses may form. It hears only of uses whose gap
// is at least the number of replicas. The others are of data that every step uses.
type loop struct {
	gap     int64 // of the latest use
	score   int   // counts the uses that have had about that gap, less the disturbances
	streams uint8 // whether its latest miss was dirty, and whether small

	// The pass under way.
	began      int64 // on the clock
	used, kept int64 // bytes, with those of new replicas

	share  float64 // of the bytes that can be hot, going by the pass before
	credit float64 // the bytes that should have been kept so far, and were not
}

func (l *loop) runs() bool { return l.score >= loopScore }

// mayStream reports whether n is part of the loop, and would cost no more to stream than what does now.
func (l *loop) mayStream(n *node) bool { return n.flags&(looping|dirty|small)&^l.streams == looping }

// disturb notes a miss that is no part of the loop, or a second use within one pass.
func (l *loop) disturb() {
	if l.gap > 0 {
		l.score = max(l.score-disturbance, -2*disturbance)
	}
}

// includes notes the gap of a use, and reports whether that is part of a loop.
func (l *loop) includes(gap int64) bool {
	if off := gap - l.gap; max(off, -off) > l.gap/gapSlack {
		l.score, l.credit = min(l.score, 0), 0
	}
	l.gap, l.score = gap, min(l.score+1, 2*disturbance)
	return l.runs()
}

// count adds a replica that has been added or used to the pass.
func (l *loop) count(n *node) {
	if l.used += n.size; n.queue != cold {
		l.kept += n.size
	}
}

// spread records a use of a detached replica that is part of a loop.
func (p *lirs) spread(id ID) {
	l, n := &p.loop, &p.nodes[id]
	free, size := p.hotLimit()-p.hotBytes, float64(n.size)
	if p.clock-l.began >= l.gap && l.used > 0 {
		l.share = float64(l.kept+free) / float64(l.used)
		l.began, l.used, l.kept = p.clock, 0, 0
	}
	l.credit += l.share * size
	slack := unevenness * float64(p.bytes) / float64(p.count)

	stays := l.credit-slack >= size/2 && n.size <= free
	if n.queue != cold {
		stays = l.credit+slack >= size/2 && free >= 0 || !l.mayStream(n)
		p.hotBytes -= n.size
	}
	p.shadow.add(n.size, p.room)
	if stays {
		l.credit, p.hotBytes = l.credit-size, p.hotBytes+n.size
		p.touch(id, hot+weight(n.flags))
	} else {
		n.flags %= oneUse
		p.touch(id, cold)
	}
	bound := 2 * (slack + size) // or a long stretch that could not be kept would be made up for by a run
	l.credit = min(max(l.credit, -bound), bound)
}

// hint leaves a replica that a loop streams in the cold queue, if the hint would make it the next victim
// anyway. Otherwise the hot ones that are used after it would go first.
func (p *lirs) hint(h Hint, n *node) {
	farthest := len(p.known.heap) == 0 || h.Next >= p.known.heap[0].at
	if n.queue == cold && p.loop.runs() && h.Next != Never && farthest {
		h.Next = Unknown
	}
	p.table.hint(h, n)
}

// walkLoop yields the hot replicas of a loop, the latest first: that one is needed last.
func (p *lirs) walkLoop(yield func(ID) bool) bool {
	var next [weights]ID
	for w := range next {
		next[w] = p.queues[hot+w].tail
	}
	for {
		latest := none
		for _, id := range next {
			if id != none && (latest == none || p.nodes[id].stamp > p.nodes[latest].stamp) {
				latest = id
			}
		}
		if latest == none {
			return true
		}
		n := &p.nodes[latest]
		if next[n.queue-hot] = n.prev; p.loop.mayStream(n) && !yield(latest) {
			return false
		}
	}
}
