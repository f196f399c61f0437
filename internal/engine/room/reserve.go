package room

import (
	"context"
	"math"
	"strconv"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/alloc"
	"github.com/residency/residency/internal/engine/fault"
	"github.com/residency/residency/internal/recycle"
)

// A Demand asks for room.
type Demand struct {
	alloc.Demand
	For   Purpose
	Reach Reach
	Cold  Cold
	// Then, unless it is nil, is called once the room has been taken, with the block if For is
	// ForBlock. If it fails, it has given the room back.
	Then func(alloc.Block) error

	Asker *Asker // that waits if there is a shortage; nil if nobody does
	// Since is when a write-back first failed for the demand's call, or zero. The Asker keeps it from
	// one demand to the next, and a demand for the room of a write-back is given that of the eviction.
	Since Stamp
	// Spare says that the caller could do with less. So a shortage is not final, and staging stays.
	Spare bool

	// Grows is the replica that needs to be larger, if that is why the demand is made. It is a victim, however
	// lately it was used, only with MayEvictGrower.
	Grows          Replica
	Growth         alloc.Growth
	MayEvictGrower bool

	// The rest are for the replicas of a request.
	Set      Set
	Heir     bool   // one victim's block could serve before its eviction has ended; see Choice.Donor
	Prefetch bool   // it must not evict what another prefetch has brought
	Margin   Margin // of a prefetch

	tries, plans int
	choice       Choice
}

// A Purpose is what a demand takes.
type Purpose uint8

// The purposes, with the field of alloc.Demand that says how much.
const (
	ForBlock   Purpose = iota // Block: a block of the pool
	ForBytes                  // Less: bytes that the pool does not allocate, until Refund
	ForStaging                // Less: likewise until Unreserve, but they do not count as fixed
	ForBudget                 // Limit: the bytes above a lower budget
	ForDriver                 // any memory that can go back to a driver which has run out
	ForGrowth                 // Growth: free room beside a block, which the caller then takes
	ForOthers                 // Less: bytes for other processes, which counts down as they are given
)

// A Reach says which victims a demand may take, by what their eviction would wait for.
type Reach uint8

// Each reach is narrower than the one before.
const (
	AnyVictim   Reach = iota // events and copies
	IdleVictim               // only its own write-back, for a caller that others may be waiting for
	CleanVictim              // nothing
	NoVictim
)

// Cold limits a demand to idle victims that were last used before a time, and that have at most a
// priority. The zero Cold is no limit.
type Cold struct {
	Before   uint64 // see Room.Now
	Priority int
}

// NoneCold is a limit that no replica is within. It is never written.
var NoneCold = Cold{Before: 1, Priority: math.MinInt}

// A Set is the request that a demand is one block of.
type Set interface {
	// Refers reports whether the request is about to lease a replica.
	Refers(Replica) bool
	// Source returns how many bytes the request may copy from a replica.
	Source(Replica) int64
	// Misses returns how many replicas the request has to fill.
	Misses() int
	// Need returns the bytes that all the request's replicas take in a room.
	Need(*Room) int64
}

// A Shortage is a demand that eviction cannot meet now.
type Shortage struct {
	Room  *Room
	Asked int64
	Cause error // the driver's refusal, or what other programs have, if the budget had room
	// Unsaved, unless it is nil, is the error of a write-back that failed during the call, and whose
	// replica would have made room.
	Unsaved error

	Never        bool // no release would help
	NeedsRelease bool // a lease has to end, so a Try fails
	// Avoidable says that a caller with spare room should ask again without it, if that is
	// at least Excess bytes.
	Avoidable bool
	Excess    int64

	unsavedChunks int64 // what such replicas keep of the budget
	fromOthers    int64 // what the demand needs from other processes
}

func (*Shortage) Error() string { return fault.ErrOutOfMemory.Error() }

// maxTries is how often a demand makes room that others then take, before it has to join the queue.
// With no limit it could starve: TestHitsCannotStarveARequestForRoom.
const maxTries = 4

// NoWait is a context that has ended, for calls that must do only what they can do at once.
var NoWait = func() context.Context {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	return ctx
}()

// Reserve takes the room that d asks for, and returns nil twice. If that is not free, it returns
// victims, which the caller evicts before it calls again. It names them only if they are enough,
// so a demand that has to wait, or fails, leaves the cache as it was. Then the error is a *Shortage.
//
// It may call the driver, so the caller holds no lock.
func (r *Room) Reserve(ctx context.Context, d *Demand) (*Choice, error) {
	if d.Asker != nil {
		d.Since = d.Asker.since
	}
	for {
		changes := r.BeginChange()
		err := r.take(ctx, d)
		full, isFull := fault.As[*alloc.FullError](err)
		r.EndChange(d.Asker, !isFull) // a Then that fails has had the room too
		if !isFull {
			r.share.Split()
			return nil, err
		}
		short := Shortage{Room: r, Asked: d.Block.Size + d.Less, Cause: full.Driver}
		d.tries++
		if d.Reach == NoVictim || d.tries > maxTries+d.plans && !d.Asker.In(r) {
			d.tries = 0
			return nil, short.copy()
		}
		choice, again, err := r.findRoom(ctx, d, full, &short, changes)
		switch {
		case choice != nil || err != nil:
			return choice, err
		case again:
		case d.Block.MinHeadroom > 0 && !short.Never:
			d.Block.MinHeadroom, d.Cold = 0, Cold{}
		case d.Block.Placement > alloc.Snug:
			d.Block.Placement = alloc.Snug // any gap is better than a wait
		default:
			return nil, short.copy()
		}
	}
}

// copy keeps a Shortage that is never returned off the heap.
func (s Shortage) copy() *Shortage { return &s }

// take takes the room for d if it is free, and otherwise returns an *alloc.FullError.
func (r *Room) take(ctx context.Context, d *Demand) (err error) {
	var block alloc.Block
	switch d.For {
	case ForBlock:
		block, err = r.takeBlock(ctx, d)
	case ForBytes, ForStaging:
		err = r.Pool.Reserve(ctx, d.Less)
	case ForBudget:
		err = r.Pool.Lower(ctx, d.Limit)
	case ForDriver:
		before := r.Pool.Stats().Allocated
		_ = r.Pool.Trim(ctx) // judged by its effect
		if r.Pool.Stats().Allocated >= before {
			err = &alloc.FullError{Driver: device.ErrOutOfMemory}
		}
	case ForGrowth:
		if !d.Growth.Met() {
			err = new(alloc.FullError)
		}
	case ForOthers:
		d.Less -= r.share.give(ctx, d.Less)
		if d.Less > 0 {
			err = new(alloc.FullError)
		}
	}
	if err != nil {
		return err
	}
	if d.Then != nil {
		err = d.Then(block)
	}
	if d.For == ForBytes { // after Then, so that whoever finds the room smaller also finds what took it
		r.reserved.Add(d.Less)
		r.queue.WakeAll() // some may never fit now
	}
	return err
}

func (r *Room) takeBlock(ctx context.Context, d *Demand) (alloc.Block, error) {
	block, err := r.Pool.Alloc(ctx, &d.Block)
	if err != nil {
		return block, err
	}
	if err = r.checkMargin(d, nil); err != nil {
		r.FreeBlock(block)
	}
	return block, err
}

// findRoom looks for room that d lacks: with other processes, among the replicas, and in staging.
// It returns victims, or that the demand is worth another try, or else it fills in short.
func (r *Room) findRoom(ctx context.Context, d *Demand, full *alloc.FullError, short *Shortage, changes uint64) (_ *Choice, again bool, _ error) {
	if d.For == ForGrowth {
		return r.findGrowth(d), false, nil
	}
	if !r.checkSupply(d, full, short) {
		return nil, false, nil
	}
	want := d.Demand
	if d.For == ForOthers {
		want.Less = r.Pool.WholeUnits(want.Less)
	}
	freed := r.freed.Load()
	s := search{r: r, d: d, scan: r.Pool.Scan(want)}
	lack, shared := max(1, s.scan.Lack()), r.share != nil && !d.Refused && d.For != ForOthers
	if shared && r.share.grow(lack, d.Block) {
		return nil, true, nil
	}
	if s.scan.Scattered() && d.rearranges() && d.For != ForDriver {
		if c := r.moving(d, s.scan.Moves); c != nil {
			return c, false, nil
		}
	}
	if s.scan.OnlyHeadroom() || d.Cold == NoneCold {
		return nil, false, nil
	}
	s.run()
	if c := s.shrinking(); c != nil {
		return c, false, nil
	}
	found := s.scan.Done()
	short.Unsaved, short.unsavedChunks = s.failed.err, s.failed.chunks
	if d.For == ForOthers { // which are glad of any part
		found = len(s.taken) > 0
	}
	switch {
	case d.Cold.Before != 0 && (!found || s.priority > d.Cold.Priority):
		return nil, false, nil
	case found && d.Reach == AnyVictim && r.mayHaveMissedALowerPriority(freed):
		return nil, r.freed.Load() != freed, nil
	case found:
		if shared {
			r.share.reportLack(lack)
		}
		r.unstick(d.Asker)
		c := s.choose()
		if err := r.checkMargin(d, c); err != nil {
			return nil, false, err
		}
		return c, false, nil
	case d.Reach != AnyVictim:
		return nil, false, nil
	case shared && r.share.grow(s.scan.Lack(), alloc.Request{}):
		return nil, true, nil
	}
	if short.Unsaved != nil && !r.fitsBeside(d, s.failed.bytes) {
		short.Never = true // whatever leases end
		return nil, false, nil
	}
	lack, staging := s.scan.Lack(), r.Staging.Reserved()
	if !d.Spare && staging > 0 && (staging >= lack || !s.obstructed || d.For == ForOthers) {
		return nil, true, r.ShedStaging(ctx)
	}
	if shared {
		short.fromOthers = r.share.step(lack)
	}
	if !r.explain(short, &s, lack-staging, changes) {
		return nil, true, nil
	}
	s.awaitIdle(short)
	return nil, false, nil
}

// explain says in short why s has failed by lack bytes. It reports false if the room has changed
// since the demand's try, so that the failure means nothing.
func (r *Room) explain(short *Shortage, s *search, lack int64, changes uint64) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.changes != changes {
		return false
	}
	d, alone := s.d, !s.leased && r.changing == 0
	if s.obstructed || r.changing > 0 { // passers leave room only for a demand that takes no spare
		short.Excess = lack
	}
	short.Avoidable, short.NeedsRelease = d.Spare, !alone && r.changing == 0
	short.Never = alone && !d.Spare && short.fromOthers == 0 && d.For != ForOthers
	short.NeedsRelease = short.NeedsRelease || alone && short.fromOthers > 0
	if s.sparedExpected && (!d.Spare || lack > 0) {
		r.ranking.Refused()
	}
	return true
}

// mayHaveMissedALowerPriority follows a search that began when r.freed had the given value. The
// room of a replica that was being freed meanwhile should go before one of a higher priority.
func (r *Room) mayHaveMissedALowerPriority(freed uint64) bool {
	if r.removed.Load() == freed {
		return false
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.ranking.HasPriorities()
}

// ShedStaging frees the staging, once the copies in it have ended.
func (r *Room) ShedStaging(ctx context.Context) error {
	if err := r.Staging.Shed(ctx); err != nil {
		return &fault.WaitError{For: "copies through the staging of " + strconv.Quote(r.Name), Err: err}
	}
	return nil
}

// Reset makes d the zero Demand. It keeps the memory of its choice.
func (d *Demand) Reset() {
	c := &d.choice
	*d = Demand{choice: Choice{Victims: recycle.Emptied(c.Victims), taken: recycle.Emptied(c.taken), batch: recycle.Emptied(c.batch)}}
}
