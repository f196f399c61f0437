package transfer

import (
	"runtime"
	"sync"
)

const (
	minPiece      int64 = 512 << 10 // the least work, in bytes packed, that is worth a goroutine
	fullPiece     int64 = 1 << 20   // smaller copies cost the link much of its rate
	piecesPerLoan       = 16        // pieces after which a helper gives way to others of its turn
)

// A crew says how many goroutines pack for one call, and in what pieces.
type crew struct {
	workers int
	cost    int64 // of one worker in the window, which is full when every core or stage is busy
	piece   int64 // bytes, if a stage holds that many
}

// newCrew returns the crew for packing bytes at the given cost, as one of so many calls.
//
// A call that is alone spreads over the cores in small pieces, to end soon. Among many
// calls the cores are busy anyway, so each takes fewer goroutines and larger pieces.
func newCrew(bytes, cost int64, stages int, calls int64, files bool) crew {
	most, least := int64(min(stages, max(2, runtime.GOMAXPROCS(0)))), minPiece
	if files {
		most = int64(min(stages, fileWorkers))
	}
	if calls > 1 {
		least = min(max(cost/8, fullPiece), 2*fullPiece)
	}
	// Two pieces for each worker let its packing overlap its copying.
	workers := min(most, max(divUp(most, calls), cost/(2*least)))
	piece := max(1, int64(float64(least)*float64(bytes)/float64(cost)), bytes/(2*workers)&^4095)
	return crew{int(min(workers, divUp(bytes, piece))), divUp(windowSize, max(2, most)), piece}
}

func divUp(a, b int64) int64 { return (a + b - 1) / b }

// A stagedCopy is the packed parts of one call, cut into pieces that several
// goroutines take in turn.
type stagedCopy struct {
	// Immutable.
	call
	lender   lender
	pieces   []piece // the rows of each belong to the goroutine that takes it
	halfSize int     // what a stage has beyond two halves is scratch, for reading files

	cursor
}

// copyStaged copies p.packed. It gives back first, and the pass of each of the crew.
func copyStaged(of call, p *plan, crew crew, entered pass, from lender, first *stage) error {
	halfSize := len(first.bytes) / 2
	if of.files && of.direction == up && p.wantsScratch() {
		halfSize -= halfSize / 4
	}
	p.cut(min(int64(halfSize), crew.piece))
	workers := max(1, min(crew.workers, from.limit(), len(p.pieces))) // the budget may have shrunk since first was lent
	of.window.leave(entered, crew.workers-workers)

	of.rank.started = true
	c := &stagedCopy{call: of, lender: from, pieces: p.pieces, halfSize: halfSize}
	c.init(len(c.pieces))
	var wg sync.WaitGroup
	for range workers - 1 {
		wg.Go(func() { c.help(entered) })
	}
	c.lead(first, entered)
	wg.Wait()
	return c.err()
}

// lead copies pieces while there are any. It keeps its stage throughout, which ensures that
// the copy ends. So it gives way to a sooner call only by going on without its pass.
func (c *stagedCopy) lead(s *stage, p pass) {
	passes := 1
	c.run(s, func(int) bool {
		if passes > 0 && c.window.wanted(rank{turn: c.rank.turn}, false) {
			c.window.leave(p, 1)
			passes = 0
		}
		return false
	})
	c.lender.put(s)
	c.window.leave(p, passes)
}

// help copies pieces while there are any, and stages to be had. It gives up its stage and
// its pass while sooner calls want them.
func (c *stagedCopy) help(p pass) {
	for c.more() {
		s := c.lender.get(c.call, c.over)
		if s == nil {
			break
		}
		c.run(s, c.mustGiveWay)
		c.lender.put(s)
		if c.more() {
			p = c.window.yield(p, c.rank, c.over)
		}
	}
	c.window.leave(p, 1)
}

// mustGiveWay reports whether a helper that has copied n pieces in its stage should stop.
func (c *stagedCopy) mustGiveWay(n int) bool {
	ties := n >= piecesPerLoan
	return n > 0 && !c.halt.due() && (c.window.wanted(c.rank, ties) || c.lender.wanted(c.call, ties))
}

// A half of a stage holds one piece.
type half struct {
	bytes  []byte
	piece  *piece // nil if the half is free
	copies batch  // the device's copies of the piece
}

// run takes pieces through s until there are none, or stop says so when told how many it has
// taken. While the device copies one half of s, the host copies the other.
func (c *stagedCopy) run(s *stage, stop func(n int) bool) {
	halves := [2]half{{bytes: s.bytes[:c.halfSize]}, {bytes: s.bytes[c.halfSize:][:c.halfSize]}}
	i := 0
	for ; ; i++ {
		h := &halves[i%2]
		if c.finish(h); stop(i) {
			break
		}
		next, ok := c.take()
		if !ok {
			break
		}
		if c.halt.due() {
			for _, rows := range c.pieces[next].device {
				c.halt.skip(rows.mem, rows.rect.bounds(true))
			}
			continue
		}
		h.piece = &c.pieces[next]
		c.start(s, h)
	}
	c.finish(&halves[(i+1)%2])
}

// start packs the piece of an upload, and queues the device's copies.
func (c *stagedCopy) start(s *stage, h *half) {
	d := c.direction
	if d == up && c.files {
		r := fileReader{scratch: s.bytes[2*c.halfSize:]}
		if err := r.read(h.piece.host, h.bytes); err != nil {
			c.fail(err)
			return
		}
	} else if d == up {
		for i := range h.piece.host {
			h.piece.host[i].pack(h.bytes)
		}
	}
	for i, rows := range h.piece.device {
		d.orient(&rows.rect)
		block := len(c.pieces) == 1 && i == len(h.piece.device)-1 // there is nothing to overlap with
		if h.copies.add(s.queue.Copy(d.command(rows.mem, h.bytes, &rows.rect, block))); h.copies.err != nil {
			c.fail(h.copies.err)
			return
		}
	}
	h.copies.flush()
}

// finish waits for the device's copies, and unpacks the piece of a download.
func (c *stagedCopy) finish(h *half) {
	if h.piece == nil {
		return
	}
	if err := h.copies.wait(); err != nil {
		c.fail(err)
	} else if c.direction == down && c.files {
		if err := writeRows(h.piece.host, h.bytes); err != nil {
			c.fail(err)
		}
	} else if c.direction == down {
		for i := range h.piece.host {
			h.piece.host[i].unpack(h.bytes)
		}
	}
	h.piece = nil
}
