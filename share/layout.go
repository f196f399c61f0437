package share

import (
	"fmt"
	"math"

	"github.com/residency/residency/internal/shm"
	"github.com/residency/residency/tracker"
)

// The offsets in a buffer's segment. docs/sharing.md has the format in full.
const (
	page = 4096

	everLostAt = shm.Body     // a word that is set before the first bit of the lost map
	damagedAt  = shm.Body + 8 // a word that is set once a table has had an impossible cell
	dataAt     = page

	// Within a seat's area.
	topAt        = 0  // the number of claim cells that may be in use
	usedAt       = 8  // set once the seat has had an owner
	unfinishedAt = 16 // how many calls are changing the mailbox, or have died in that
	mailboxAt    = 64 // then the cells

	maxBytes = 1 << 42 // leaves room for the sparse seats in a 47-bit address space
)

// A layout is where the parts of a buffer's segment are. Its tables, which are the lost map and the
// seats' areas, follow the elements. Those of a buffer on a device have a mapping of their own.
type layout struct {
	shm.Header
	lostAt   int64
	seatsAt  int64
	seatSize int64
	cellsAt  int64   // within a seat's area
	levels   []int64 // the words of each level of a mailbox, leaves first
}

func ceilDiv(a, b int64) int64 { return (a + b - 1) / b }

func layOut(kind shm.Kind, elem, count int64) (layout, error) {
	if elem <= 0 {
		return layout{}, fmt.Errorf("%w: the element type has no size", tracker.ErrType)
	}
	if count < 0 || count > maxBytes/elem {
		return layout{}, fmt.Errorf("%w: %d elements of %d B", ErrInvalid, count, elem)
	}
	l := layout{lostAt: dataAt + ceilDiv(elem*count, page)*page, cellsAt: mailboxAt}
	if kind == shm.DeviceBuffer {
		l.lostAt = 0
	}
	for words := max(count, 1); len(l.levels) == 0 || words > 1; {
		words = ceilDiv(words, 64)
		l.cellsAt += 8 * words * int64(min(len(l.levels)+1, 2)) // leaves have no second word
		l.levels = append(l.levels, words)
	}
	l.seatsAt = l.lostAt + ceilDiv(8*l.levels[0], page)*page
	l.seatSize = ceilDiv(l.cellsAt+8*cellWords*maxCells, page) * page
	l.Header = shm.Header{Kind: kind, Size: l.seatAt(shm.Seats), Elem: elem, Count: count}
	if l.Size > math.MaxInt {
		return layout{}, fmt.Errorf("%w: %d B do not fit the address space", ErrNoSpace, l.Size)
	}
	if kind == shm.DeviceBuffer {
		l.Size = deviceSegmentSize
	}
	return l, nil
}

// layoutOf checks that h is a buffer of a kind, with elements of the given size.
func layoutOf(h shm.Header, kind shm.Kind, elem int64) (layout, error) {
	if h.Kind != kind {
		return layout{}, expect(h, shm.Header{Kind: kind})
	}
	l, err := layOut(kind, h.Elem, h.Count)
	if err != nil {
		return layout{}, fmt.Errorf("%w: its header gives %d elements of %d B", ErrFormat, h.Count, h.Elem)
	}
	if err := expect(h, l.Header); err != nil {
		return layout{}, err
	}
	if h.Elem != elem {
		return layout{}, fmt.Errorf("%w: its elements have %d B, not %d", ErrMismatch, h.Elem, elem)
	}
	return l, nil
}

func (l *layout) seatAt(seat int) int64 { return l.seatsAt + int64(seat)*l.seatSize }
