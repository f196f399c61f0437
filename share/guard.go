package share

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/residency/residency/internal/engine/coherence"

	"github.com/residency/residency/internal/shm"
	"github.com/residency/residency/region"
)

// A guard is one process's side of a shared buffer. Claims and shapes count bytes;
// mailboxes and the lost map count elements, which no lease splits.
//
// A write ends in three steps: it updates the lost map, posts to the other seats'
// mailboxes, and frees its claim. If its owner dies before the last, whoever finds
// the claim does all three, with every byte lost.
type guard struct {
	// Immutable.
	seg     *shm.Segment
	backing backing
	layout
	lostMap lostMap
	ending  context.Context // done once End is called
	stop    context.CancelFunc

	// life keeps End from overlapping publish, and orders calls of End.
	life sync.Mutex

	mu    sync.Mutex // guards the rest, and this handle's use of the mapping
	ended bool       // set under life too
	own   ownClaims
	seats [shm.Seats]*seatArea // made on demand
	// unseen is the elements that may have changed since the tracker was last
	// told of them, less those still in the mailbox. At first it is all.
	unseen *region.Map[struct{}]
	// lost is this handle's copy of the lost map, outside unseen. It spares a write
	// the search of the real one.
	lost    *region.Map[struct{}]
	unlocks uint
}

// A backing is what differs between a guard of a buffer in its segment, and of one on a device.
type backing interface {
	// tables returns the memory in which the layout's tables lie.
	tables() shm.Mapping
	// reserve backs a part of the tables, so that touching it cannot be fatal.
	reserve(at, n int64) error
	// sit is called before others can see that this handle has a seat.
	sit(seat int)
	// close closes the segment, and all that goes with it.
	close() error
}

// inSegment is the backing of a buffer whose elements are in its segment.
type inSegment struct{ *shm.Segment }

func (s inSegment) tables() shm.Mapping       { return s.Mapping }
func (s inSegment) reserve(at, n int64) error { return s.Reserve(at, n) }
func (inSegment) sit(int)                     {}
func (s inSegment) close() error              { return s.Close() }

type seatArea struct {
	table
	mailbox
}

var (
	errLostElsewhere = fmt.Errorf("%w (it died under a write lease, aborted one, or discarded them)", ErrAbandoned)
	errDamagedClaims = fmt.Errorf("share: %w: its record of leases has been overwritten", ErrFormat)
)

func newGuard(seg *shm.Segment, l layout, b backing) (*guard, error) {
	same := func(_, _ struct{}) bool { return true }
	g := &guard{
		seg: seg, backing: b, layout: l,
		lostMap: lostMap{seg.Word(everLostAt), b.tables().Words(l.lostAt, l.levels[0])},
		unseen:  region.NewMap(same), lost: region.NewMap(same),
	}
	g.ending, g.stop = context.WithCancel(context.Background())
	g.unseen.Set(region.Range{Hi: l.Count}, struct{}{})
	return g, seg.Sit(g.prepare, g.clean)
}

func (g *guard) area(seat int) *seatArea {
	if g.seats[seat] == nil {
		at, tables := g.seatAt(seat), g.backing.tables()
		g.seats[seat] = &seatArea{
			table{tables.Word(at + topAt), tables.Words(at+g.cellsAt, maxCells*cellWords), g.Elem * g.Count, g.seg.Word(damagedAt)},
			newMailbox(tables.Word(at+unfinishedAt), tables.Words(at+mailboxAt, (g.cellsAt-mailboxAt)/8), &g.layout),
		}
	}
	return g.seats[seat]
}

// prepare makes a seat's area ready for this handle, before the handle takes the seat.
func (g *guard) prepare(seat int) error {
	at := g.seatAt(seat)
	if err := g.backing.reserve(at, g.cellsAt); err != nil {
		return err
	}
	// Programs that know only version 1 do not count their unfinished calls.
	used := g.backing.tables().Word(at+usedAt).Swap(1) != 0
	g.area(seat).empty(used && g.Kind == shm.Buffer)
	g.own.table = g.area(seat).table
	g.own.reserve = func(cells int) error { return g.backing.reserve(at+g.cellsAt, 8*cellWords*int64(cells)) }
	g.backing.sit(seat)
	return nil
}

// clean ends the claims of a seat whose owner is gone.
func (g *guard) clean(seat int) {
	t := g.area(seat).table
	// Each cell keeps others from its bytes until it is freed, so marking them a
	// second time, after a cleaner's death, undoes nobody's write.
	for i := range t.len() {
		if r, m := t.read(i); m == writing {
			for run := range r.shape().Runs() {
				g.lostMap.set(g.elements(run), true)
				g.announce(g.elements(run), seat)
			}
		}
	}
	for i := range t.len() {
		t.setMode(i, free)
	}
	t.top.Store(0)
}

func (g *guard) elements(r region.Range) region.Range {
	return region.Range{Lo: r.Lo / g.Elem, Hi: ceilDiv(r.Hi, g.Elem)}
}

// announce posts r to every mailbox but the writer's. A process that joins later
// needs no post, because it starts with everything unseen.
func (g *guard) announce(r region.Range, writer int) {
	for seat := range g.seg.Members().Without(writer).All() {
		g.area(seat).post(r)
	}
}

// blockedLocked reports whether a living process has a claim that conflicts with c.
func (g *guard) blockedLocked(c coherence.Claim) bool {
	assertLocked(&g.mu)
	for seat := range g.seg.Others().All() {
		if g.area(seat).conflicts(c) && !g.seg.Reap(seat) {
			return true
		}
	}
	return false
}

func (g *guard) TryLock(c coherence.Claim) (bool, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.ended {
		return false, ErrClosed
	}
	// A claim that is bound to fail would be in others' way for a moment.
	if g.blockedLocked(c) {
		return false, nil
	}
	at, err := g.own.add(c)
	if err != nil {
		g.seg.Ring()
		return false, fmt.Errorf("share: %w", err)
	}
	blocked := g.blockedLocked(c)
	if g.own.damaged.Load() != 0 { // after the search, which may have passed over the damage
		err = errDamagedClaims
	}
	if blocked || err != nil {
		g.own.remove(at)
		g.seg.Ring()
		return false, err
	}
	if c.Write {
		g.own.grant(at)
	}
	return true, nil
}

func (g *guard) Wait(ctx context.Context, c coherence.Claim) error {
	err := g.seg.Await(ctx, func() shm.Verdict {
		g.mu.Lock()
		defer g.mu.Unlock()
		if g.blockedLocked(c) {
			return shm.Patrol
		}
		return shm.Done
	})
	if errors.Is(err, shm.ErrClosed) {
		return nil // TryLock says so
	}
	return err
}

func (g *guard) Changes(s region.Shape, changed func(region.Range, error)) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if !g.ended {
		g.catchUpLocked(s, changed)
	}
}

// catchUpLocked reports the parts of s that other processes may have changed. It takes
// them out of g.unseen, and brings g.lost up to date there.
func (g *guard) catchUpLocked(s region.Shape, changed func(region.Range, error)) {
	assertLocked(&g.mu)
	g.area(g.seg.Seat()).drain(func(r region.Range) { g.unseen.Set(r, struct{}{}) })
	if !touches(g.unseen, g.elements(s.Bounds())) {
		return
	}
	for run := range s.Runs() {
		for r := range g.unseen.Segments(g.elements(run)) {
			g.unseen.Delete(r)
			g.lost.Delete(r)
			for !r.Empty() {
				end, lost := g.lostMap.run(r)
				var why error
				if lost {
					g.lost.Set(region.Range{Lo: r.Lo, Hi: end}, struct{}{})
					why = errLostElsewhere
				}
				changed(region.Range{Lo: r.Lo * g.Elem, Hi: end * g.Elem}, why)
				r.Lo = end
			}
		}
	}
}

func touches(m *region.Map[struct{}], r region.Range) bool {
	if m.Len() > 0 {
		for range m.Segments(r) {
			return true
		}
	}
	return false
}

func (g *guard) Wrote(s region.Shape, lost bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.ended {
		return
	}
	g.catchUpLocked(s, func(region.Range, error) {})
	for run := range s.Runs() {
		r := g.elements(run)
		if lost {
			g.lostMap.set(r, true)
			g.lost.Set(r, struct{}{})
		} else if g.lost.Len() > 0 {
			for mended := range g.lost.Segments(r) {
				g.lostMap.set(mended, false)
			}
			g.lost.Delete(r)
		}
		g.announce(r, g.seg.Seat())
	}
}

func (g *guard) Unlock(c coherence.Claim) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if at := g.own.find(c); at >= 0 && !g.ended {
		g.own.remove(at)
		g.seg.Ring()
		g.reapSleepersLocked()
	}
}

// reapSleepersLocked now and then checks whether waiting processes are alive. One that
// died waiting, with no claim, is in nobody's way, so nothing else would notice it. Every
// Unlock would then make a system call to wake it.
func (g *guard) reapSleepersLocked() {
	assertLocked(&g.mu)
	const every = 256
	if g.unlocks++; g.unlocks%every == 0 {
		for seat := range g.seg.Sleepers().All() {
			g.seg.Reap(seat)
		}
	}
}

// publish names the segment, unless the tracker has been closed meanwhile.
func (g *guard) publish(ctx context.Context, path shm.Path, replace bool) error {
	g.life.Lock()
	defer g.life.Unlock()
	if g.ended {
		return ErrClosed
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(g.ending, cancel)()
	err := g.seg.Publish(ctx, path, replace)
	if err != nil && g.ending.Err() != nil {
		return ErrClosed
	}
	return err
}

func (g *guard) End() {
	g.stop() // publish may be waiting for a stopped process
	g.life.Lock()
	defer g.life.Unlock()
	g.mu.Lock()
	again := g.ended
	g.ended = true
	g.mu.Unlock()
	// Close waits for those in Wait, who need mu. After them nobody else is left.
	if !again {
		_ = g.backing.close() // at worst the file stays until it is reclaimed
	}
}
