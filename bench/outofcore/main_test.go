package main

import (
	"cmp"
	"errors"
	"flag"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/synctest"

	td "github.com/residency/residency/internal/testdev"
)

// measures runs the program, whose rows check their own results, and counts the rows that it measured.
func measures(t *testing.T, rows []row, args string, want int) {
	t.Helper()
	var out strings.Builder
	err := run(t.Context(), strings.Fields("-runs 1 -deadline 10m "+args), rows, &out, os.Stderr)
	t.Log("\n" + out.String())
	td.OK(t, err)
	if got := strings.Count(out.String(), "× the floor"); got != want || strings.Contains(out.String(), "NaN") {
		t.Errorf("%d rows were measured, want %d, and only numbers", got, want)
	}
}

var everyRow = flag.Bool("all", false, "let TestSim run every row")

// simBounds are the most that each row may take on sim: its time against the floor, and its uploads
// against the least. The rows of tasks vary by up to 4% with the order in which goroutines run.
var simBounds = map[string]struct{ time, bytes float64 }{
	"gemm4096/tasks/pinned":   {1.14, 1.13},
	"gemm4096/tasks/plain":    {1.14, 1.13},
	"gemm4096/leases/pinned":  {1.54, 1.50},
	"gemm2048/tasks/pinned":   {1.06, 1.04},
	"gemm2048/tasks/plain":    {1.06, 1.04},
	"layers/leases/pinned":    {1.08, 1.08},
	"layers/leases/plain":     {1.08, 1.08},
	"layers/prefetch/pinned":  {1.10, 1.10},
	"layers/prefetch/plain":   {1.10, 1.10},
	"layers/tasks/pinned":     {1.12, 1.11},
	"layers/tasks/plain":      {1.12, 1.11},
	"stream/leases/plain":     {1.01, 1},
	"tiny/tasks/ring":         {1.01, 0},
	"tiny/tasks/grid16":       {1.01, 0},
	"tiny/tasks/grid16apart":  {1.01, 0},
	"tiny/tasks/grid512":      {1.01, 0},
	"tiny/tasks/grid512apart": {1.01, 0},
	"tiny/tasks/fresh":        {1.01, 0},
}

// bounded returns a row that also checks its result against simBounds.
func bounded(t *testing.T, plain row) row {
	return row{plain.name, func(r *rig) result {
		// What a loop streams differs by a few matrices from pass to pass, so its bounds are for the median.
		if runs := r.runs; strings.HasPrefix(plain.name, "layers/") {
			r.runs = 7
			defer func() { r.runs = runs }()
		}
		res := plain.run(r)
		if len(res.runs) == 0 {
			return res
		}
		// The order in which goroutines run can leave one tracker with a worse choice for good.
		three := []result{res, plain.run(r), plain.run(r)}
		slices.SortFunc(three, func(a, b result) int { return cmp.Compare(a.median().took, b.median().took) })
		res = three[1]
		most, m := simBounds[plain.name], res.median()
		if got := ratio(m.took, res.floor.time()); got > most.time {
			t.Errorf("%s took %.3f times the floor, want at most %v", plain.name, got, most.time)
		}
		if up, least := m.after.Uploaded-m.before.Uploaded, res.floor.up.least; float64(up) > most.bytes*float64(least) {
			t.Errorf("%s uploaded %d bytes, want at most %v times %d", plain.name, up, most.bytes, least)
		}
		return res
	}}
}

// With -v this shows how well the library overlaps its work, in exact simulated time.
func TestSim(t *testing.T) {
	only, want := "4096/.*/pinned|layers/.*/plain|stream|tiny", 12
	if *everyRow {
		only, want = ".", len(allRows())-1 // cuBLASXt needs CUDA
	}
	synctest.Test(t, func(t *testing.T) {
		rows := allRows()
		for i := range rows {
			rows[i] = bounded(t, rows[i])
		}
		measures(t, rows, "-backend sim -scale 128 -only "+only, want)
	})
}

func TestOpenCL(t *testing.T) {
	td.OpenCL(t, 1)
	dir := t.TempDir()
	measures(t, allRows(), "-backend opencl -scale 64 -only 2048/tasks/plain|leases/p|ring -profile "+dir, 5)
	if profile := td.Must(os.Stat(filepath.Join(dir, "tiny-tasks-ring.pprof")))(t); profile.Size() == 0 {
		t.Error("the profile is empty")
	}
}

func TestCUDAStandIn(t *testing.T) {
	if td.OnStandIns(t) {
		measures(t, allRows(), "-scale 128 -only 4096/tasks/pinned|xt/pinned|layers/tasks/pinned|stream|ring", 5)
	}
}

func TestLeastUploads(t *testing.T) {
	for _, c := range []struct{ count, room, want int }{
		{4, 33, 32}, // A and B fit
		{4, 3, 128}, // nothing stays
		{2, 4, 12},  // one tile of A stays for each row, or one of B between rows
	} {
		if got := leastUploads(c.count, c.room); got != c.want {
			t.Errorf("%+v: got %d", c, got)
		}
	}
}

func TestWrongResultsFailTheirRow(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		corrupt := row{"corrupt", func(r *rig) result {
			r.needMatrices().want[7]++
			r.needLayers().weights[100].data[0] ^= 0x8000
			return result{}
		}}
		var out strings.Builder
		args := strings.Fields("-backend sim -scale 128 -only corrupt|leases/pinned")
		td.Is(t, "run", run(t.Context(), args, append([]row{corrupt}, allRows()...), &out, io.Discard), errWrong)
		if strings.Count(out.String(), "FAILED") != 2 {
			t.Errorf("want two failures, and got:\n%s", &out)
		}
	})
}

func TestLateRowsAreGivenUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		never := make(chan struct{})
		defer close(never)
		var out, log strings.Builder
		err := run(t.Context(), strings.Fields("-backend sim -scale 128 -runs 1 -deadline 100ms -only hung|4096/tasks/pinned|ring"),
			append([]row{{"hung", func(*rig) result { <-never; return result{} }}}, allRows()...), &out, &log)
		if !errors.Is(err, errHung) || strings.Count(out.String(), errDeadline.Error()) != 2 || strings.Count(out.String(), errHung.Error()) != 1 ||
			strings.Count(out.String(), "× the floor") != 1 || !strings.Contains(log.String(), "TestLateRowsAreGivenUp") {
			t.Errorf("got error %v after:\n%s", err, &out)
		}
	})
}

func TestBadFlags(t *testing.T) {
	for _, args := range []string{"-scale 3", "-scale 256", "-runs 0", "-only (", "-only nothing", "-backend metal", "-deadline 0", "extra"} {
		td.Is(t, args, run(t.Context(), strings.Fields(args), allRows(), io.Discard, io.Discard), errUsage)
	}
}
