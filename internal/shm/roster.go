package shm

import (
	"fmt"
	"iter"
	"math/bits"
	"sync"
	"sync/atomic"
)

// Seats is how many handles a segment can have at once.
const Seats = 64

// A seat's part of the segment is changed by whoever has the seat's lock: its
// owner, or after the owner's death the one who cleans up.
type roster struct {
	members *atomic.Uint64 // shared: a bit for each seat that is in use or needs cleaning
	seat    int            // -1 before Sit
	clean   func(seat int)
	// Lingers, unless it is nil, reports whether the dead owner of a seat may still do harm. Until
	// it may not, it counts as alive. Set it before Sit.
	Lingers func(seat int) bool

	// A description's locks do not exclude its own users, so this does.
	reaping sync.Mutex
}

// A Set is some seats.
type Set uint64

// All yields the seats in ascending order.
func (s Set) All() iter.Seq[int] {
	return func(yield func(int) bool) {
		for rest := uint64(s); rest != 0 && yield(bits.TrailingZeros64(rest)); {
			rest &= rest - 1
		}
	}
}

// Without returns s less one seat.
func (s Set) Without(seat int) Set { return s &^ (1 << seat) }

// Sit takes a seat, and calls prepare, if any, before others can see it taken.
//
// From then on this handle calls clean for seats whose owners have died, and for
// its own at Close. A process may die in clean, and another then repeats it.
func (s *Segment) Sit(prepare func(seat int) error, clean func(seat int)) error {
	s.clean = clean
	for seat := range s.Members().All() {
		s.Reap(seat)
	}
	for seat := range Seats {
		ok, err := setLock(s.file, exclusive, seatLocks+int64(seat), 1)
		if err != nil {
			return err
		}
		if !ok {
			continue
		}
		if !s.vacate(seat) {
			s.leave(seat)
			continue
		}
		if prepare != nil {
			if err := prepare(seat); err != nil {
				return err // Close drops the lock
			}
		}
		s.seat = seat
		s.members.Or(1 << seat)
		return nil
	}
	return fmt.Errorf("%w: the limit is %d", ErrCrowded, Seats)
}

// Seat returns this handle's seat.
func (s *Segment) Seat() int { return s.seat }

// Members returns the seats in use, whose owners may have died.
func (s *Segment) Members() Set { return Set(s.members.Load()) }

// Others is Members without this handle's seat.
func (s *Segment) Others() Set { return s.Members().Without(s.seat) }

// Reap cleans a seat if it has no living owner, and reports whether that is so.
// It costs a system call.
func (s *Segment) Reap(seat int) bool {
	if seat == s.seat {
		return false
	}
	s.reaping.Lock()
	defer s.reaping.Unlock()
	// With a failing lock call the owner counts as alive, which is the safe side.
	if ok, _ := setLock(s.file, exclusive, seatLocks+int64(seat), 1); !ok {
		return false
	}
	defer s.leave(seat)
	return s.vacate(seat)
}

// leave drops the lock of a seat that is not this handle's.
func (s *Segment) leave(seat int) {
	_, _ = setLock(s.file, unlocked, seatLocks+int64(seat), 1) // at worst the seat stays out of use until Close
}

// vacate needs the seat's lock. It reports whether the seat is now free.
func (s *Segment) vacate(seat int) bool {
	bit := uint64(1) << seat
	switch {
	case s.members.Load()&bit == 0:
		return true
	case seat != s.seat && s.Lingers != nil && s.Lingers(seat):
		return false
	}
	s.clean(seat)
	s.sleepers.And(^bit)
	s.members.And(^bit)
	s.Ring()
	return true
}
