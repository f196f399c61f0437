package compress

import (
	"context"
	"fmt"
	"math"
	"slices"
	"sync/atomic"

	"github.com/residency/residency/tracker"
)

// A Matrix is rows of bfloat16 that never change. It is coded, or else was left plain.
type Matrix struct {
	spec    Spec
	buffer  *tracker.Buffer[byte] // pages, or the plain elements
	firsts  []int                 // the index of each page's first element; nil if it is plain
	serial  int                   // among the coded matrices of its Coder
	charged *atomic.Int64         // the Coder's count of host bytes; nil if it is plain
}

// Coded reports whether m is coded.
func (m *Matrix) Coded() bool { return m != nil && m.firsts != nil }

// Size returns the bytes that all of m takes on a device and on its link.
func (m *Matrix) Size() int64 {
	switch {
	case m == nil:
		return 0
	case m.Coded():
		return int64(len(m.firsts)) * pageBytes
	}
	return int64(m.buffer.Len())
}

// Close ends m, as tracker.Buffer.Unregister does. Closing the tracker ends it too.
func (m *Matrix) Close(ctx context.Context) error {
	if m == nil {
		return errorf(tracker.ErrInvalid, "nil Matrix")
	}
	err := m.buffer.Unregister(ctx)
	if err == nil && m.Coded() {
		m.charged.Add(-int64(m.buffer.Len()))
	}
	return err
}

// Rows is a run of rows of a matrix.
type Rows struct {
	matrix *Matrix
	lo, hi int
}

// Rows names rows lo up to hi. Bad bounds surface where they are used.
func (m *Matrix) Rows(lo, hi int) Rows { return Rows{m, lo, hi} }

// Stored returns a read of the one range of bytes that has r, coded or not. It is for Prefetch and Hint.
func (r Rows) Stored() (tracker.Access, error) {
	run, err := r.locate()
	return run.stored, err
}

// A run is Rows that have been checked and found.
type run struct {
	stored          tracker.Access
	pages           int // zero if stored needs no decoding
	first, elements int
}

func (r run) plainBytes() int { return r.elements * elementBytes }

// maxRun is the most elements that are decoded at once. Past it, the kernels' indices would overflow.
const maxRun = math.MaxInt32 - pageBytes

func (r Rows) locate() (run, error) {
	m := r.matrix
	if m == nil {
		return run{}, errorf(tracker.ErrInvalid, "rows of a nil Matrix")
	}
	if r.lo < 0 || r.lo > r.hi || r.hi > m.spec.Rows {
		return run{}, errorf(tracker.ErrRange, "rows %d up to %d of matrix %q, which has %d", r.lo, r.hi, m.spec.Label, m.spec.Rows)
	}
	first, end := r.lo*m.spec.Cols, r.hi*m.spec.Cols
	switch {
	case end-first > maxRun:
		return run{}, errorf(tracker.ErrRange, "a run of %d elements of matrix %q, where the limit is %d", end-first, m.spec.Label, maxRun)
	case first == end:
		return run{stored: m.buffer.Read(0, 0)}, nil
	case !m.Coded():
		return run{stored: m.buffer.Read(first*elementBytes, end*elementBytes)}, nil
	}
	lo, hi := m.pagesBefore(first+1)-1, m.pagesBefore(end)
	return run{m.buffer.Read(lo*pageBytes, hi*pageBytes), hi - lo, first, end - first}, nil
}

// pagesBefore returns how many pages start before an element.
func (m *Matrix) pagesBefore(element int) int {
	n, _ := slices.BinarySearch(m.firsts, element)
	return n
}

func errorf(kind error, format string, args ...any) error {
	return fmt.Errorf("compress: %s: %w", fmt.Sprintf(format, args...), kind)
}
