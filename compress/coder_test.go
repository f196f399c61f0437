package compress

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"math"
	"math/rand/v2"
	"os"
	"testing"

	"github.com/residency/residency/device"
	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/internal/testdev"
	"github.com/residency/residency/tracker"
)

func TestSizes(t *testing.T) {
	const rows, cols = 512, 4096
	random := rand.New(rand.NewPCG(1, 2))
	someAre := func(oneIn int, mask uint16) func(int, uint16) uint16 {
		return func(_ int, x uint16) uint16 {
			if random.IntN(oneIn) == 0 {
				return uint16(random.Uint32()) & mask
			}
			return x
		}
	}
	for name, c := range map[string]struct {
		change func(i int, x uint16) uint16
		most   float64 // of the plain size
	}{
		"weights":                 {func(_ int, x uint16) uint16 { return x }, 0.76},
		"half are zeros":          {someAre(2, 0x8000), 0.76},
		"a third are subnormal":   {someAre(3, 0x807f), 0.76},
		"all are zeros":           {someAre(1, 0), 0.76},
		"half the rows are small": {func(i int, x uint16) uint16 { return x - uint16(i/(rows*cols/2))*40<<7 }, 0.76},
		"one in twenty is noise":  {someAre(20, 0xffff), 0.86},
		"all are noise":           {someAre(1, 0xffff), 1},
	} {
		t.Run(name, func(t *testing.T) {
			w, xs := newWorld(t, sims(t, 1), 64<<20), weights(rows*cols, 1)
			for i := range xs {
				xs[i] = c.change(i, xs[i])
			}
			m := testdev.Must(w.coder.Slice(t.Context(), xs, Spec{Rows: rows, Cols: cols}))(t)
			if share := float64(m.Size()) / (rows * cols * elementBytes); share > c.most || m.Coded() != (c.most < 1) {
				t.Errorf("it takes %.4f of its size, want at most %v; coded: %v", share, c.most, m.Coded())
			}
			w.fetch(w.gpus[0], sample{m, xs}, 3, rows-1)
		})
	}
}

func TestTinyMatricesStayPlain(t *testing.T) {
	w := newWorld(t, sims(t, 1), 1<<20)
	for _, s := range []Spec{{}, {Rows: 3}, {Cols: 3}, {Rows: 3, Cols: 5}} {
		xs := weights(s.Rows*s.Cols, 1)
		m := testdev.Must(w.coder.Slice(t.Context(), xs, s))(t)
		if m.Coded() {
			t.Errorf("%+v is coded", s)
		}
		w.fetch(w.gpus[0], sample{m, xs}, 0, s.Rows)
	}
}

func TestFilesAreCodedWhileTheBudgetHasRoom(t *testing.T) {
	const budget, rows, cols, count = 16 << 20, 256, 4096, 12 // 24 MiB
	xs := weights(count*rows*cols, 1)
	f := fileOf(t, xs)
	for name, spill := range map[string]tracker.Option{"no spilling": nil, "spilling": tracker.SpillDir(t.TempDir())} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, sims(t, 1), 8<<20, tracker.HostBudget(budget), spill)
			host := w.tracker.Host()
			load := func(i int) sample {
				m, err := w.coder.File(t.Context(), f, int64(fileOffset+i*rows*cols*elementBytes), Spec{Rows: rows, Cols: cols})
				return sample{testdev.Must(m, err)(t), xs[i*rows*cols:]}
			}
			var all []sample
			var coded int64
			room := host.Room()
			for i := range count {
				if all = append(all, load(i)); all[i].Coded() {
					coded += all[i].Size()
				}
			}
			testdev.OK(t, w.coder.Close(t.Context()))
			if left := host.Room(); coded < budget/2 || spill == nil && left > room-coded || left < budget/freeShare || w.tracker.Disk().Stats().Downloaded > 0 {
				t.Errorf("%d B are coded, and the room went from %d to %d B", coded, room, left)
			}
			for _, s := range all {
				w.fetch(w.gpus[0], s, 0, rows)
			}
			if peak := host.Stats().Peak; peak > budget || coded > budget-budget/freeShare {
				t.Errorf("%d B are coded, and the peak was %d B", coded, peak)
			}
			testdev.OK(t, errors.Join(all[0].Close(t.Context()), all[1].Close(t.Context())))
			if all[count-1].Coded() || !load(count-1).Coded() {
				t.Error("the last matrix should be coded only once others have ended")
			}
		})
	}
}

func TestWithNoHostBudgetCodedBytesStayWithinThatOfTheCache(t *testing.T) {
	w := newWorld(t, sims(t, 1), 1<<20)
	testdev.OK(t, w.tracker.Host().SetBudget(t.Context(), 3<<20))
	w.coded(weights(1<<20, 1), 1024)
	if testdev.Must(w.coder.Slice(t.Context(), weights(1<<20, 2), Spec{Rows: 1024, Cols: 1024}))(t).Coded() {
		t.Error("3 MiB are coded, and nothing is left free")
	}
}

func TestCodedBytesArePinnedUnlessThatTakesTheDevicesMemory(t *testing.T) {
	plain, mirrored := sim.New(sim.Config{Pinning: device.PinHost}), sim.New(sim.Config{Pinning: device.PinMirrored})
	w := newWorld(t, []device.Device{plain, mirrored}, 64<<20)
	before := [2]int64{plain.Counters().Pinned, mirrored.Counters().Pinned}
	s := w.coded(weights(1<<20, 1), 1024)
	if a, b := plain.Counters().Pinned-before[0], mirrored.Counters().Pinned-before[1]; a < s.Size() || b != 0 {
		t.Errorf("of %d B, %d and %d are pinned", s.Size(), a, b)
	}
	plain.Fail(sim.Fault{Ops: sim.Pin})
	w.fetch(w.gpus[0], w.coded(weights(1<<20, 2), 1024), 0, 1024)
}

func TestBadMatrices(t *testing.T) {
	w, ctx, xs := newWorld(t, sims(t, 1), 1<<20), t.Context(), weights(1<<16, 1)
	f, closed, spec := fileOf(t, xs), fileOf(t, xs), Spec{Rows: 256, Cols: 256}
	testdev.OK(t, closed.Close())
	ended, cancel := context.WithCancel(ctx)
	cancel()
	registered := weights(1<<16, 1)
	testdev.Must(tracker.Register(w.tracker, registered))(t)
	errOf := func(_ *Matrix, err error) error { return err }
	for name, c := range map[string][2]error{
		"short slice":      {errOf(w.coder.Slice(ctx, xs[1:], spec)), tracker.ErrRange},
		"negative":         {errOf(w.coder.Slice(ctx, xs, Spec{Rows: -256, Cols: -256})), tracker.ErrRange},
		"overflow":         {errOf(w.coder.File(ctx, f, 0, Spec{Rows: math.MaxInt, Cols: 4})), tracker.ErrRange},
		"registered slice": {errOf(w.coder.Slice(ctx, registered, spec)), tracker.ErrOverlap},
		"short file":       {errOf(w.coder.File(ctx, f, fileOffset+1, spec)), io.ErrUnexpectedEOF},
		"negative offset":  {errOf(w.coder.File(ctx, f, -1, spec)), fs.ErrInvalid},
		"nil file":         {errOf(w.coder.File(ctx, nil, 0, spec)), fs.ErrInvalid},
		"closed file":      {errOf(w.coder.File(ctx, closed, 0, spec)), os.ErrClosed},
		"ended context":    {errOf(w.coder.Slice(ended, xs, spec)), context.Canceled},
		"no tracker":       {errOf(NewCoder(nil).Slice(ctx, xs, spec)), tracker.ErrInvalid},
	} {
		testdev.Is(t, name, c[0], c[1])
	}
}

func TestAFileThatShrinksWhileItIsCodedLeavesNothing(t *testing.T) {
	w := newWorld(t, sims(t, 1), 1<<20, tracker.HostBudget(256<<20))
	room, f := w.tracker.Host().Room(), fileOf(t, weights(3*maxPiece/2, 1))
	_, err := w.coder.code(t.Context(), Spec{}, cut(section{f, fileOffset}, 8, maxPiece))
	if !errors.Is(err, io.ErrUnexpectedEOF) || !errors.As(err, new(*tracker.FileError)) {
		t.Errorf("got %v, want a FileError", err)
	}
	if testdev.OK(t, w.coder.Close(t.Context())); w.tracker.Host().Room() != room {
		t.Errorf("the room went from %d to %d B", room, w.tracker.Host().Room())
	}
}

// BenchmarkCode includes reading the system's cache, and the first touch of the coded pages.
func BenchmarkCode(b *testing.B) {
	const rows, cols = 4096, 4096
	w, f := newWorld(b, sims(b, 1), 1<<20), fileOf(b, weights(rows*cols, 1))
	b.SetBytes(rows * cols * elementBytes)
	for b.Loop() {
		m := testdev.Must(w.coder.File(b.Context(), f, fileOffset, Spec{Rows: rows, Cols: cols}))(b)
		b.StopTimer()
		testdev.OK(b, m.Close(b.Context()))
		b.StartTimer()
	}
}
