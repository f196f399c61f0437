package shm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"sync/atomic"
	"time"
)

// A pledge is an amount that lasts exactly as long as some process has a copy of one descriptor.
// That descriptor locks as many bytes of the segment's file, far past its end. So the kernel
// keeps the list of pledges, and no death can leave it wrong.
//
// All pledges together own the last seat, whose part of the segment shows their sum. To a
// program that knows no pledges, they are one more member.

// PledgeSeat is the seat of the pledges, unless a handle has it.
const PledgeSeat = Seats - 1

const (
	maxPledge   = 1 << 42
	pledgeSlots = 1 << 20 // of maxPledge bytes each, from the second on
)

// Pledge makes a pledge of n. The caller then adds n to the sum that the seat shows.
func (s *Segment) Pledge(ctx context.Context, n int64) (*os.File, error) {
	f, err := os.OpenFile(fmt.Sprint("/proc/self/fd/", s.file.Fd()), os.O_RDWR, 0) // a description of its own
	if err != nil {
		return nil, err
	}
	// Whoever cleans the seat has its lock for a moment, and a handle that sits there for good.
	giveUp := time.Now().Add(time.Second)
	err = retry(ctx, func() error {
		held, err1 := setLock(f, shared, holdLock, 1)
		seated, err2 := setLock(f, shared, seatLocks+PledgeSeat, 1)
		switch err := errors.Join(err1, err2); {
		case err == nil && !seated && time.Now().After(giveUp):
			return fmt.Errorf("%w: buffers on a device need the last of the budget's %d seats", ErrCrowded, Seats)
		case !held || !seated:
			return cmp.Or(err, errAgain)
		}
		if ok, err := setLock(f, exclusive, (1+rand.Int64N(pledgeSlots))*maxPledge, min(n, maxPledge)); !ok {
			return cmp.Or(err, errAgain)
		}
		return nil
	})
	if err != nil {
		return nil, errors.Join(err, f.Close())
	}
	s.members.Or(1 << PledgeSeat)
	return f, nil
}

// ClosePledge closes a copy of a pledge. A pledge holds its segment as a handle does, so the last
// copy may have to reclaim it.
func ClosePledge(pledge *os.File) error {
	name, nameErr := os.Readlink(fmt.Sprint("/proc/self/fd/", pledge.Fd()))
	if err := errors.Join(nameErr, pledge.Close()); err != nil {
		return err
	}
	return Path(name).reclaim(false)
}

// IsFile reports whether f, such as a pledge, is of this segment.
func (s *Segment) IsFile(f *os.File) bool {
	ours, err1 := s.file.Stat()
	theirs, err2 := f.Stat()
	return err1 == nil && err2 == nil && os.SameFile(ours, theirs)
}

// Tally returns the sum of the pledges, and lowers shown to that. It costs two system calls for each.
func (s *Segment) Tally(shown *atomic.Int64) int64 {
	s.reaping.Lock()
	defer s.reaping.Unlock()
	if s.seat == PledgeSeat {
		return 0
	}
	if ok, _ := setLock(s.file, shared, seatLocks+PledgeSeat, 1); !ok {
		return 0
	}
	defer s.leave(PledgeSeat)
	// While only one handle lowers shown, any change of it is a rise for a pledge that sum may lack.
	alone, _ := setLock(s.file, exclusive, tallyLock, 1)
	before := shown.Load()
	sum, err := lockedWithin(s.file, maxPledge, (1+pledgeSlots)*maxPledge)
	if err != nil {
		sum = before // the safe side
	}
	if alone {
		if sum < before && shown.CompareAndSwap(before, sum) {
			s.Ring()
		}
		_, _ = setLock(s.file, unlocked, tallyLock, 1) // at worst only this handle can lower it
	}
	return sum
}

// lockedWithin counts the bytes from lo up to hi that other descriptions have locked.
func lockedWithin(f *os.File, lo, hi int64) (int64, error) {
	if lo >= hi {
		return 0, nil
	}
	at, n, err := findLock(f, lo, hi-lo)
	if n == 0 {
		return 0, err
	}
	below, err1 := lockedWithin(f, lo, at)
	above, err2 := lockedWithin(f, at+n, hi)
	return below + n + above, cmp.Or(err1, err2)
}
