package task_test

import (
	"bytes"
	"fmt"
	"testing"

	"github.com/residency/residency/internal/testdev"
	"github.com/residency/residency/task"
	"github.com/residency/residency/tracker"
)

func TestDiscardOfAViewKeepsTheBytesBetweenItsRows(t *testing.T) {
	const rows, width = 64, 16 << 10
	for name, opts := range map[string][]tracker.Option{
		"mapped":  nil,
		"spilled": {tracker.HostBudget(2 * rows * width), tracker.SpillDir(t.TempDir())},
	} {
		for _, columns := range []int{1, width * 3 / 4} {
			t.Run(fmt.Sprint(name, columns), func(t *testing.T) {
				w := newWorldOn(t, tracker.New(opts...), sims(1), task.Config{})
				x, want := testdev.Must(tracker.Allocate[byte](w.tr, rows*width))(t), bytes.Repeat([]byte{7}, rows*width)
				overwrite(w, x, want)
				testdev.OK(t, w.tr.Host().Evict(w.ctx, x))
				all := x.View(0, tracker.Dim{Count: rows, Stride: width}, tracker.Dim{Count: width, Stride: 1})
				w.submit(task.Discard(all.Crop(1, 0, columns).Write()))
				w.wait()
				overwrite(w, testdev.Must(tracker.Allocate[byte](w.tr, rows*width))(t), make([]byte, rows*width))
				rest := x.Slice(w.lease(w.tr.Host(), all.Crop(1, columns, width).Read()))
				for row := range rows {
					equal(w, rest[row*width:], want[:width-columns])
				}
				_, err := w.tr.Host().Acquire(w.ctx, x.Read(width, width+1))
				testdev.Is(t, "Acquire", err, tracker.ErrLost)
			})
		}
	}
}

func TestSliceOfTheHostsCacheIsNoPlainSlice(t *testing.T) {
	w := spillingWorld(t)
	for _, x := range []*tracker.Buffer[uint32]{w.inFile(8), testdev.Must(tracker.Allocate[uint32](w.tr, 8))(t)} {
		l := w.lease(w.tr.Host(), x.Read(0, 8))
		_, err := w.rt.Submit(w.ctx, kernel("blend", 4, task.Out(make([]uint32, 4)), task.In(x.Slice(l)[4:]), word(0)))
		testdev.Is(t, "Submit", err, tracker.ErrOverlap)
	}
}

func TestCopyRefusesAViewInAnotherOrder(t *testing.T) {
	w := simWorld(t, 1, task.Config{})
	x, y := register(w, ramp[uint32](8, 1)), register(w, make([]uint32, 8))
	dim := func(count, stride int) tracker.Dim { return tracker.Dim{Count: count, Stride: stride} }
	for _, v := range []tracker.View{x.View(7, dim(8, -1)), x.View(0, dim(4, 1), dim(2, 4)), x.View(0, dim(2, 0), dim(8, 1))} {
		_, err := w.rt.Submit(w.ctx, task.Copy(y.Write(0, 8), v.Read()))
		testdev.Is(t, "as the source", err, tracker.ErrRange)
	}
	_, err := w.rt.Submit(w.ctx, task.Copy(y.View(7, dim(8, -1)).Write(), x.Read(0, 8)))
	testdev.Is(t, "as the destination", err, tracker.ErrRange)
	w.submit(task.Copy(y.Write(0, 8), x.View(0, dim(1, 99), dim(2, 4), dim(4, 1)).Read()))
	equal(w, contents(w, y), ramp[uint32](8, 1))
}
