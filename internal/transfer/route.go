package transfer

import (
	"cmp"
	"errors"
)

const (
	minStaged int64 = 2 << 20 // below this, waking goroutines for contiguous bytes costs more than it gains
	maxSmall  int64 = 64 << 10
	// maxPlanned is how many fillings of a small stage are planned at once. A longer plan
	// would take far more memory than the stage saves.
	maxPlanned = 256
)

// A call is what the goroutines of one upload or download need to take their turn.
type call struct {
	direction direction
	rank      rank
	halt      *Halt
	depth     int // the commands that copyParts queues at first, if it has a halt
	queues    *queues
	window    *window // nil in a small call
	files     bool    // every part is of a file, so the call cannot do without a stage
}

// transfer copies parts over the link. A few small ones go straight to the driver, with
// no plan and no allocation.
func (l *Link) transfer(w *way, h *Halt, parts []Part, turn uint64) error {
	if h.due() {
		h.skipParts(parts, w.direction)
		return nil
	}
	var size, plain int64 // all bytes, and those in ordinary memory
	var narrow, listed bool
	var files int
	for i := range parts {
		p := &parts[i]
		if size += p.Rect.size(); !p.Host.Pinned {
			plain += p.Rect.size()
			narrow = narrow || l.discrete && p.narrow()
		}
		if listed = listed || p.hostRows != nil; p.Host.File != nil {
			files++
		}
	}
	if 0 < files && files < len(parts) {
		return l.transferEach(w, h, filesApart(parts), turn)
	}
	if most := maxPlanned * w.plain.size; w.plain.size < minPlainStage && size > most {
		return l.transferEach(w, h, cutParts(unlisted(parts, w.direction), most), turn)
	}
	c := call{direction: w.direction, rank: rank{turn: turn}, halt: h, depth: firstDepth, queues: &w.small, files: files > 0}
	if size > maxSmall {
		c.queues, c.window = &w.bulk, &w.window
	}
	large := plain >= minStaged && l.staging.limit() > 0
	if large || narrow || listed || len(parts) >= minRun || c.files {
		err := l.transferPlanned(w, c, parts, large)
		if errors.Is(err, errNoStage) {
			err = l.transferPlanned(w, c, parts, false)
		}
		if !errors.Is(err, errNoStage) {
			return err
		}
	}
	if listed {
		parts = unlisted(parts, w.direction)
	}
	if c.direction == down && len(parts) == 1 && 0 < plain && plain <= maxSmall && l.staging.size > 0 {
		if s := (idleStages{&l.staging}).get(c, nil); s != nil {
			defer l.staging.put(s)
			return downloadSmall(s, &parts[0])
		}
	}
	return l.copyDirect(c, parts)
}

func (l *Link) transferEach(w *way, h *Halt, groups [][]Part, turn uint64) error {
	for _, parts := range groups {
		if err := l.transfer(w, h, parts, turn); err != nil {
			return err
		}
	}
	return nil
}

// filesApart returns the parts in memory, and those of files.
func filesApart(parts []Part) [][]Part {
	groups := make([][]Part, 2)
	for _, p := range parts {
		if p.Host.File == nil {
			groups[0] = append(groups[0], p)
		} else {
			groups[1] = append(groups[1], p)
		}
	}
	return groups
}

// errNoStage says that a plan got no stage. Nothing was copied. A call for files waits for
// a plain stage however long that takes.
var errNoStage = errors.New("transfer: no stage")

// transferPlanned packs the parts that gain by it, and gives the others to the driver.
// With large set it also packs long parts in ordinary memory, which gain only by a pinned stage.
func (l *Link) transferPlanned(w *way, c call, parts []Part, large bool) error {
	p := plans.Get().(*plan)
	defer p.recycle()
	p.packed = p.appendSorted(p.packed, parts, c.direction)
	p.choose(c.direction, large, l.discrete)
	if len(p.packed) > 0 {
		if err := l.copyPacked(w, c, p, large); err != nil {
			return err
		}
	}
	return l.copyDirect(c, p.direct)
}

// copyPacked waits for c's turn, finds a lender, and copies p.packed.
func (l *Link) copyPacked(w *way, c call, p *plan, large bool) error {
	calls := w.staged.Add(1)
	defer w.staged.Add(-1)
	bytes, cost := p.measure()
	crew := newCrew(bytes, cost, cmp.Or(l.staging.limit(), maxQueues), calls, c.files)
	entered := c.window.enter(c.rank, crew.cost, crew.workers)

	var from lender = &l.staging
	if !large && cost < minStaged {
		from = idleStages{&l.staging}
	}
	first, err := from.get(c, nil), errNoStage
	if first == nil && !large {
		plain := plainStages{c.queues, &w.plain}
		first, err = plain.open(c, nil)
		from = plain
	}
	if first == nil {
		c.window.leave(entered, crew.workers)
		return err
	}
	return copyStaged(c, p, crew, entered, from, first)
}

// downloadSmall downloads one small part through a pinned stage. That spares the driver
// a wait of its own, about a sixth of the time; an upload gains nothing.
func downloadSmall(s *stage, p *Part) error {
	in, out := p.Rect, p.Rect
	in.packDst(0)
	out.packSrc(0)
	_, err := s.queue.Copy(down.command(p.Mem, s.bytes, &in, true))
	if err == nil {
		out.copyHost(p.Host.Bytes, s.bytes)
	}
	return err
}
