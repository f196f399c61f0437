package task

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/certain"
	"github.com/residency/residency/internal/recycle"
	"github.com/residency/residency/region"
	"github.com/residency/residency/task/internal/deps"
	"github.com/residency/residency/tracker"
)

// A batch is short kernels in one flight, in an order that the graph allows. Leases for each task would cost
// several times its launch, since each must be ordered after the last. So a batch takes one set.
// Each task is launched after the one before, so a failure skips the rest.
//
// If the tasks all repeat the accesses of the first, its leases serve. Otherwise the batch has shares:
// ranges that touch share a lease, and all its bytes have to be in place. Bytes of a share are lost
// only if a kernel that writes them ran and failed. Every written share is leased as a ReadWrite,
// whose release does not mend what an overlapping lease has lost.
type batch struct {
	nodes  []*node
	apart  []*node                              // those that were gathered although they may follow none of the others
	shares []share                              // one for each lease; none if those are the first task's own
	bySet  map[*deps.Set[*node, setNotes]]int16 // the share of each byte set, once there are more than fewShares
	parts  []part                               // one for each operand of each node, if there are shares
}

// A share is the bytes of one lease of a batch.
type share struct {
	first  *operand // the first that lies in it; valid until the flight lands
	buffer uint64
	bytes  region.Range
	writes bool
	merged bool // it serves ranges other than the first's
	task   int  // the first that uses it
}

// A part is the bytes of one operand of a batch.
type part struct {
	bytes  region.Range
	share  int16
	task   int16
	writes bool
}

const (
	// A batch takes at most half the window, so that the next is launched while it runs
	// (TestDependentTasksLeaveNoGapOnTheirDevice). With no bound, other users of its bytes would
	// starve (TestLaunchesRunAheadOnlySoFar, TestAnEndlessChainLetsOthersIn).
	maxBatch     = windowTasks / 2
	maxBatchTime = windowTime / 2

	// These bound a batch with shares, which keeps the bytes of all its tasks until the last has
	// run (TestABatchEndsAtItsBounds).
	tinyRun    = 100 * time.Microsecond // of one kernel; a longer one hides the cost of its own leases
	batchShare = 8                      // one part in so many of the room, or uploads would find none
	fewShares  = 16                     // the latest ones, which are all that an operand is compared with
	maxShares  = 4096                   // or an index would not fit a part

	// A batch looks past so many tasks that cannot join it, or gathering would take time in the length
	// of the queue.
	maxSkipped = 16

	// So many tasks go by after a batch has failed to get its leases. Otherwise each task would
	// gather the same batch again, at a cost in the length of the queue
	// (TestRangesThatCannotShareALeaseSeldomTry).
	shortPause  = 16
	longPause   = 256 // if its ranges are not aligned, which will not pass
	pauseShares = 48  // and as many again for each so many leases that it asked for
)

func (b *batch) sharesLeases() bool { return len(b.shares) > 0 }

// gatherLocked lists the tasks that could form a batch with n, which a runner has just taken. It
// lists none, or at least two. They stay in the graph until letGoLocked, but can be cancelled.
func (b *batch) gatherLocked(n *node) {
	w := n.worker
	if n.newer == nil || n.seq < w.window.noBatchUntil || !n.suitsBatchLocked(w) {
		return
	}
	w.rt.walks++
	g, rival := gathering{b: b, w: w, walk: w.rt.walks, queued: n.newer}, w.ready.first()
	next := g.afterLocked(n)
	repeating := next != nil && next.repeats(n)
	timeLeft, roomLeft := maxBatchTime, n.placed.room/batchShare
	admit := func(n *node) bool {
		timeLeft, roomLeft = timeLeft-n.load.Timing.On(w.load), roomLeft-n.placed.need
		switch {
		case timeLeft < 0 || len(b.nodes) == maxBatch:
			return false
		case !repeating:
			return roomLeft >= 0 && !n.isSureToFetchLocked(w) && b.add(n, w.info.Align)
		case len(b.nodes) > 0 && !n.repeats(b.nodes[0]):
			return false
		}
		b.nodes = append(b.nodes, n)
		return true
	}
	if next == nil || !admit(n) {
		return
	}
	for next != nil && (rival == nil || rival.priority <= next.priority) && admit(next) {
		next = g.afterLocked(next)
	}
	if len(b.nodes) == 1 {
		b.cut(0)
	}
}

// suitsBatchLocked reports whether n may be in a batch on w. A task that asks for a layout
// may not: its lease could be for another view of the same bytes.
func (n *node) suitsBatchLocked(w *worker) bool {
	if !n.load.Timing.Measured(w.load) || n.alone || n.has(privateArg|lastArg|layoutArg) || n.err != nil {
		return false
	}
	for i := range n.operands {
		if !n.operands[i].shape.IsContiguous() {
			return false
		}
	}
	return true
}

// isSureToFetchLocked reports whether n reads bytes that w lacks, and that no queued task writes. The batch
// would be cut there, after much had been gathered for nothing.
func (n *node) isSureToFetchLocked(w *worker) bool {
	for i := 0; w.hintingLocked() && i < len(n.operands); i++ {
		if op := &n.operands[i]; op.reads && op.version == 0 && op.missingOn(w) > 0 {
			return true
		}
	}
	return false
}

// A gathering looks for the tasks of one batch.
type gathering struct {
	b       *batch
	w       *worker
	walk    uint64 // marks the nodes whose inBatch is of this batch
	queued  *node  // the next to look at, in the order of submission
	skipped int
}

// joined is the inBatch of a task that is in the batch.
const joined = -1

// afterLocked notes that n has joined the batch, and returns a task that may join next, or nil. That is a
// repeat of n, or else the oldest, since neighbours in that order tend to have ranges that touch.
func (g *gathering) afterLocked(n *node) *node {
	var successor *node
	n.visit, n.inBatch = g.walk, joined
	for i := 0; i < len(n.successors) && len(n.successors) <= deps.FewTasks; i++ {
		if s := n.successors[i].to; s.kind == kernelKind {
			g.visit(s)
			if s.inBatch++; successor == nil && g.admitsLocked(s, n) {
				successor = s
			}
		}
	}
	if successor != nil && (successor == n.newer || successor.repeats(n)) {
		return successor
	}
	for ; g.queued != nil && g.skipped < maxSkipped; g.queued = g.queued.newer {
		s := g.queued
		if s.kind == kernelKind {
			g.visit(s)
		}
		switch {
		case s.kind == kernelKind && s.inBatch == joined:
		case s.kind == kernelKind && s.priority == n.priority && !s.repeats(n) && g.admitsLocked(s, n):
			if g.skipped = 0; s.inBatch == 0 {
				s.gathered, g.b.apart = true, append(g.b.apart, s)
			}
			return s
		default:
			g.skipped++
		}
	}
	return successor
}

// letGoLocked lets the tasks leave the graph that b has kept there.
func (b *batch) letGoLocked() {
	for _, n := range b.apart {
		if n.gathered = false; n.err != nil {
			n.worker.rt.advanceLocked(n, n.worker.rt.now(), nil)
		}
	}
	b.apart = recycle.Emptied(b.apart)
}

func (g *gathering) visit(n *node) {
	if n.visit != g.walk {
		n.visit, n.inBatch = g.walk, 0
	}
}

// admitsLocked reports whether n may come after p, and follows only the batch and what is launched.
func (g *gathering) admitsLocked(n, p *node) bool {
	return n.phase <= ready && n.predecessors == n.inBatch+len(n.behind) && n.mayJoinLocked(p, g.w) && n.canFollowLocked(g.w)
}

// mayJoinLocked reports whether n may come after p in a batch on w.
func (n *node) mayJoinLocked(p *node, w *worker) bool {
	switch {
	case !n.suitsBatchLocked(w):
		return false
	case n.repeats(p):
		// If p has moved, the tasks behind it are still placed where it was. They come along, or each
		// would be placed again and launched by itself.
		return n.worker == w || n.mobility != pinned && n.placementOn(w) != nil && n.canRunOnLocked(w)
	}
	return n.worker == w && max(p.load.Timing.On(w.load), n.load.Timing.On(w.load)) <= tinyRun
}

// repeats reports whether n has the grid of p, and uses the same bytes in the same modes.
func (n *node) repeats(p *node) bool {
	if n.global != p.global || len(n.operands) != len(p.operands) {
		return false
	}
	for i := range n.operands {
		if a, b := &n.operands[i], &p.operands[i]; a.Set != b.Set || a.reads != b.reads || a.writes != b.writes {
			return false
		}
	}
	return true
}

// add appends n and its shares, unless those could be too many. Ranges that touch share a lease if
// they lie a multiple of align apart. If align is zero, only equal ones do.
func (b *batch) add(n *node, align int64) bool {
	if len(b.shares)+len(n.operands) > maxShares {
		return false
	}
	for i := range n.operands {
		op := &n.operands[i]
		at := b.shareFor(op, align)
		b.parts = append(b.parts, part{op.shape.Bounds(), int16(at), int16(len(b.nodes)), op.writes})
	}
	b.nodes = append(b.nodes, n)
	return true
}

// shareFor returns the index of a share that serves op from now on.
func (b *batch) shareFor(op *operand, align int64) int {
	if at, ok := b.bySet[op.Set]; ok && b.shares[at].take(op, align) {
		return int(at)
	}
	at := len(b.shares) - 1
	for at >= max(0, len(b.shares)-fewShares) && !b.shares[at].take(op, align) {
		at--
	}
	if at < max(0, len(b.shares)-fewShares) {
		at = len(b.shares)
		b.shares = append(b.shares, share{first: op, buffer: op.buffer, bytes: op.shape.Bounds(), writes: op.writes, task: len(b.nodes)})
		if old := at - fewShares; old >= 0 {
			if b.bySet == nil {
				b.bySet = map[*deps.Set[*node, setNotes]]int16{}
			}
			b.bySet[b.shares[old].first.Set] = int16(old)
		}
	}
	return at
}

// take makes s serve op, if it can. Bytes that no task writes never come under a write, as that
// would end their copies elsewhere.
func (s *share) take(op *operand, align int64) bool {
	switch bytes := op.shape.Bounds(); {
	case s.buffer != op.buffer || bytes.Lo > s.bytes.Hi || bytes.Hi < s.bytes.Lo:
		return false
	case bytes == s.bytes:
		s.writes = s.writes || op.writes
	case align == 0 || bytes.Empty() || s.bytes.Empty() || (bytes.Lo-s.bytes.Lo)&(align-1) != 0:
		return false
	case s.writes != op.writes && (op.writes || !s.bytes.Contains(bytes)):
		return false
	default:
		s.bytes, s.merged = s.bytes.Hull(bytes), true
	}
	return true
}

// cut leaves at most the first few tasks, with no merged share.
func (b *batch) cut(tasks int) {
	nodes := b.nodes
	clear(b.bySet)
	b.nodes, b.shares, b.parts = nodes[:0], recycle.Emptied(b.shares), b.parts[:0]
	for _, n := range nodes[:tasks] {
		if !b.add(n, 0) {
			break
		}
	}
	clear(nodes[len(b.nodes):])
}

// listShares lists an access for each share of r's batch. It stops at a share whose bytes
// are not in place, and returns that.
func (r *runner) listShares() *share {
	w := r.worker
	r.tried = recycle.Emptied(r.tried)
	for i := range r.batch.shares {
		s := &r.batch.shares[i]
		r.tried = append(r.tried, s.first.access().Async().Try())
		if s.writes {
			makeReadWrite(&r.tried[i])
		}
		if s.merged && !widen(w.memory, &r.tried[i], s.bytes) || !s.merged && s.first.missingOn(w) > 0 {
			return s
		}
	}
	return nil
}

// acquireShares takes the leases of r's batch, or of as much of it as is in place. If that is
// one task, or fails, it leaves no batch. Then the first task's own acquire reports any error.
func (r *runner) acquireShares() (leases tracker.Leases, ok bool) {
	b, w := &r.batch, r.worker
	for s := r.listShares(); s != nil; s = r.listShares() {
		if s.merged { // its ranges may each be in place
			b.cut(len(b.nodes))
		} else {
			b.cut(s.task)
		}
	}
	err := errAgain
	if len(b.nodes) > 1 {
		leases, err = w.memory.AcquireAll(context.Background(), r.tried...)
	}
	r.tried = recycle.Emptied(r.tried)
	switch {
	case errors.Is(err, tracker.ErrAlignment):
		r.dropBatch(longPause)
	case err != nil:
		r.dropBatch(shortPause)
	case r.keepBatchIfAligned(leases):
		return leases, true
	}
	leases.Cancel()
	return nil, false
}

// keepBatchIfAligned reports whether r's batch may run under some leases, and drops it otherwise.
// Only an aligned lease suits every access to its bytes, whatever the options of the first.
func (r *runner) keepBatchIfAligned(leases tracker.Leases) bool {
	for _, lease := range leases {
		if lease.Offset()&(r.worker.info.Align-1) != 0 {
			r.dropBatch(longPause)
			return false
		}
	}
	return true
}

func (r *runner) dropBatch(pause int64) {
	r.batchPause = pause * int64(1+len(r.batch.shares)/pauseShares)
	r.batch.cut(0)
}

// startBatchLocked adds to f, which has the first task of b, the others up to one that was
// cancelled. It returns the last.
func (f *flight) startBatchLocked(b *batch, at instant) *node {
	w, n := f.queue.worker, b.nodes[0]
	f.nodes, f.shares, f.parts = slices.Grow(f.nodes, len(b.nodes)), append(f.shares, b.shares...), append(f.parts, b.parts...)
	for _, next := range b.nodes[1:] {
		if next.err != nil {
			break
		}
		if next.worker != w {
			o := next.placementOn(w)
			next.mobility, o.copyTime = movable, 0
			next.moveLocked(o)
		}
		n.leaveUpcomingLocked(!next.repeats(n)) // a repeat would only give the same bytes another hint
		next.setPhaseLocked(started, at)
		n, f.nodes = next, append(f.nodes, next)
	}
	return n
}

// arg returns the kernel's argument for one of the operands of all b's tasks.
func (b *batch) arg(operand int, leases tracker.Leases) device.Arg {
	if !b.sharesLeases() {
		return leases[operand%len(leases)].Arg()
	}
	p := &b.parts[operand]
	arg := leases[p.share].Arg()
	if arg.Mem != nil {
		arg.Offset, arg.Size, arg.ReadOnly = arg.Offset+p.bytes.Lo-b.shares[p.share].bytes.Lo, p.bytes.Len(), !p.writes
	}
	return arg
}

// A shareEnd is the event that ends one written share of a batch. It is a engine.PartialWrite:
// without it, one failed kernel would lose the ranges of all the others under its lease.
type shareEnd struct {
	certain.Flag
	events []device.Event // of the batch
	parts  []part
	share  int

	judge   sync.Once // sets what follows, if the last event has failed
	err     error
	spoiled []region.Range
}

// endOf returns the event that ends one lease of f, which is a batch.
func (f *flight) endOf(lease int) *shareEnd {
	return &shareEnd{Flag: certain.Flag{Certain: certain.All(f.events...)}, events: f.events, parts: f.parts, share: lease}
}

func (e *shareEnd) last() device.Event { return e.events[len(e.events)-1] }

func (e *shareEnd) Wait(ctx context.Context) error {
	err := e.last().Wait(ctx)
	if done, outcome := e.Poll(); done {
		return outcome
	}
	return err
}

// Poll gives the error of the first task if that was skipped, or else that of a writer that ran.
func (e *shareEnd) Poll() (bool, error) {
	if done, err := e.last().Poll(); !done || err == nil {
		return done, nil
	}
	e.judge.Do(func() {
		if _, err := e.events[0].Poll(); errors.Is(err, device.ErrSkipped) {
			e.err = err
			return
		}
		for _, p := range e.parts {
			if !p.writes || int(p.share) != e.share || int(p.task) >= len(e.events) {
				continue
			}
			if _, err := e.events[p.task].Poll(); err != nil && !errors.Is(err, device.ErrSkipped) {
				e.err, e.spoiled = cmp.Or(e.err, err), append(e.spoiled, p.bytes)
			}
		}
	})
	return true, e.err
}

func (e *shareEnd) Spoiled() []region.Range { return e.spoiled }
