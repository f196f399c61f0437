package transfer

import (
	"slices"
	"sync"
	"time"
)

// maxDirect is the most that a copy engine is given at once. An engine does not interrupt
// a copy, so this bounds how long an urgent one waits behind it. A call's fixed cost is
// about a hundredth of the time that this many bytes take.
const maxDirect int64 = 32 << 20

// A call that can be stopped queues only a few commands ahead, since none can be taken back. Each time
// that it has so many, it waits for the older half. If that was brief, it queues more from then on.
const (
	// With more, a cancelled call goes on for long: TestSetThatTimesOutLoadsOnlyAFew. With fewer,
	// a call of a few parts would cost two round trips.
	firstDepth = 4
	// Without this, short copies would cost a wait each: TestCallThatCanBeStoppedIsAsFast.
	briefWait = time.Millisecond
)

// copyDirect gives parts to the driver as they are.
func (l *Link) copyDirect(c call, parts []Part) error {
	if len(parts) == 0 {
		return nil
	}
	cost := windowSize / maxQueues
	if c.window != nil && l.engine {
		size := sizeOf(parts)
		if size > maxDirect {
			return c.copyPieces(cutParts(parts, maxDirect))
		}
		cost = min(max(cost, size), windowSize/2) // two at least, so that one is ready when the other ends
	}
	defer c.window.leave(c.window.enter(c.rank, cost, 1), 1)
	return c.copyParts(parts)
}

func sizeOf(parts []Part) (size int64) {
	for i := range parts {
		size += parts[i].Rect.size()
	}
	return size
}

// cutParts divides parts into pieces of at most limit bytes.
func cutParts(parts []Part, limit int64) (pieces [][]Part) {
	filled := limit
	for _, p := range parts {
		if p.Rect.size() == 0 {
			continue
		}
		for _, p.Rect = range p.Rect.split(limit) {
			if filled += p.Rect.size(); filled > limit {
				pieces, filled = append(pieces, nil), p.Rect.size()
			}
			pieces[len(pieces)-1] = append(pieces[len(pieces)-1], p)
		}
	}
	return pieces
}

// copyPieces copies two pieces at a time, and between pieces gives way to sooner calls.
func (c call) copyPieces(pieces [][]Part) error {
	var cur cursor
	cur.init(len(pieces))
	entered := c.window.enter(c.rank, windowSize/2, 2)
	c.rank.started, c.depth = true, firstDepth/2 // for each of the two
	work := func() {
		p := entered
		for i, ok := cur.take(); ok; i, ok = cur.take() {
			if err := c.copyParts(pieces[i]); err != nil {
				cur.fail(err)
			}
			if cur.more() && !c.halt.due() {
				p = c.window.yield(p, c.rank, cur.over)
			}
		}
		c.window.leave(p, 1)
	}
	var wg sync.WaitGroup
	wg.Go(work)
	work()
	wg.Wait()
	return cur.err()
}

// copyParts makes a driver call for each part. Unless it can be stopped, it queues all before it
// waits, so that they cost one round trip.
func (c call) copyParts(parts []Part) error {
	q, err := c.queues.get(c.rank, nil)
	if err != nil {
		return err
	}
	defer c.queues.put(q)
	if c.halt != nil && sizeOf(parts) > maxDirect {
		parts, c.depth = slices.Concat(cutParts(parts, maxDirect)...), firstDepth/2
	}
	var b batch
	for i := 0; i < len(parts) && b.err == nil; i++ {
		if c.halt != nil && len(b.events) >= c.depth && b.waitForHalf() < briefWait {
			c.depth *= 2
		}
		if c.halt.due() {
			c.halt.skipParts(parts[i:], c.direction)
			break
		}
		if p := &parts[i]; p.Rect.size() > 0 {
			b.add(q.Copy(c.direction.command(p.Mem, p.Host.Bytes, &p.Rect, i == len(parts)-1)))
		}
	}
	return b.wait()
}
