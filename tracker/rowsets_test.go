package tracker_test

import (
	"testing"

	"github.com/residency/residency/tracker"
)

// The range and the rows that overlap it need one range. The other rows are far from that, or misaligned in it.
func TestRowsThatOverlapAWrittenRangeLeaveOtherRowsInTheirTable(t *testing.T) {
	const width = 100
	everywhere(t, func(w *world) {
		m, b := w.d[0], w.register(mib)
		for _, row := range []int{21, 8192} {
			ls, err := m.AcquireAll(w.ctx, b.ReadWrite(0, 1000), b.Rows(width, []int32{2, 0}).Read(), b.Rows(width, spaced(row, 1, 1)).Read())
			w.ok(err)
			w.store(m, b, ls[0], 0, 1000, byte(row))
			w.same(w.peek(m, b, ls[1], int64(ls[1].Slots()[0])*width, width), b.want[2*width:][:width])
			w.same(w.peek(m, b, ls[2], int64(ls[2].Slots()[0])*width, width), b.want[row*width:][:width])
			ls.Release()
		}
	}, tracker.Budget(64*kib))
}
