package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"runtime/pprof"
	"slices"
	"strings"
	"time"

	"github.com/residency/residency/inspect"
	"github.com/residency/residency/tracker"
)

// A trial is work that can be repeated. Only run is timed; the others may be nil.
type trial struct {
	prepare, run, check func()

	warmUps int      // beyond the first run
	session *session // whose counts to report, or nil
}

// A sample is one run.
type sample struct {
	took          time.Duration
	before, after tracker.Stats
}

func (t *trial) once() (s sample) {
	if t.prepare != nil {
		t.prepare()
	}
	if t.session != nil {
		s.before = t.session.gpu.Stats()
	}
	start := time.Now()
	t.run()
	s.took = time.Since(start)
	if t.session != nil {
		s.after = t.session.gpu.Stats()
	}
	if t.check != nil {
		t.check()
	}
	return s
}

// again times the second run of a part of a floor.
func (t *trial) again() time.Duration {
	t.once()
	return t.once().took
}

// measure runs a row's trial.
func (r *rig) measure(t trial, f floor) result {
	res := result{floor: f, first: t.once().took}
	for range t.warmUps {
		t.once()
	}
	runtime.GC() // or garbage of the set-up is collected during a run
	for range r.runs {
		res.runs = append(res.runs, t.once())
	}
	slices.SortFunc(res.runs, func(a, b sample) int { return cmp.Compare(a.took, b.took) })
	if r.profile != "" && t.session != nil {
		r.record(t)
	}
	return res
}

// record repeats a trial for a CPU profile, and once more for a timeline.
func (r *rig) record(t trial) {
	must(os.MkdirAll(r.profile, 0o777))
	write := func(suffix string, fill func(*os.File)) {
		file := get(os.Create(filepath.Join(r.profile, strings.ReplaceAll(r.name, "/", "-")+suffix)))
		defer func() { must(file.Close()) }()
		fill(file)
	}
	write(".pprof", func(file *os.File) {
		must(pprof.StartCPUProfile(file))
		defer pprof.StopCPUProfile()
		for range r.runs {
			t.once()
		}
	})
	config := inspect.TimelineConfig{Stalls: true}
	if t.session.runtime != nil {
		config.Runtimes = append(config.Runtimes, t.session.runtime)
	}
	timeline := get(inspect.NewTimeline(t.session.tracker, config))
	defer timeline.Stop()
	t.once()
	write(".json", func(file *os.File) { get(timeline.WriteTo(file)) })
}

// A floor is the time that no schedule of a row's work can beat.
type floor struct {
	resident time.Duration
	up, down crossing

	besideKernels float64 // the raw rate up while kernels run, if measured; the floor leaves it out
}

// A crossing is the least bytes that go one way, and the raw rate for them in bytes a second.
type crossing struct {
	least int64
	rate  float64
}

func (c crossing) time() time.Duration {
	if c.least == 0 {
		return 0
	}
	return time.Duration(float64(c.least) / c.rate * 1e9)
}

func (f floor) time() time.Duration { return max(f.resident, f.up.time(), f.down.time()) }

// A result is a row's measurements. With no runs, the row was skipped, and note says why.
type result struct {
	floor floor
	first time.Duration
	runs  []sample // fastest first
	note  string
}

func (r result) median() sample { return r.runs[len(r.runs)/2] }

func (r result) String() string {
	if len(r.runs) == 0 {
		return "skipped: " + r.note
	}
	m, f := r.median(), r.floor
	from, to := &m.before, &m.after
	text := fmt.Sprintf("%s, %.2f× the floor of %s", ms(m.took), ratio(m.took, f.time()), ms(f.time()))
	if up := to.Uploaded - from.Uploaded; up > 0 && f.up.least > 0 {
		rate := float64(up) / m.took.Seconds()
		text += fmt.Sprintf("; up %s, %.2f× the least, at %.3g GB/s, %.0f%% of raw", size(up), ratio(up, f.up.least), rate/1e9, 100*rate/f.up.rate)
	}
	lines := []string{text, r.note, "floor: " + f.String(),
		fmt.Sprintf("runs: %s to %s, and the first %s", ms(r.runs[0].took), ms(r.runs[len(r.runs)-1].took), ms(r.first))}
	if from.Counts != to.Counts {
		lines = append(lines, fmt.Sprintf("also: down %s, within %s, %d evictions, %d prefetches wasted; waits of %s for room or leases, %s for copies, %s for events",
			size(to.Downloaded-from.Downloaded), size(to.Local-from.Local), to.Evictions-from.Evictions, to.PrefetchesWasted-from.PrefetchesWasted,
			ms(to.WaitTime-from.WaitTime), ms(to.CopyWaitTime-from.CopyWaitTime), ms(to.EventWaitTime-from.EventWaitTime)))
	}
	return strings.Join(slices.DeleteFunc(lines, func(s string) bool { return s == "" }), "\n    ")
}

func (f floor) String() string {
	var parts []string
	if f.resident > 0 {
		parts = append(parts, "resident "+ms(f.resident))
	}
	for i, c := range []crossing{f.up, f.down} {
		if c.least > 0 {
			parts = append(parts, fmt.Sprintf("%s %s at %.3g GB/s raw is %s", []string{"up", "down"}[i], size(c.least), c.rate/1e9, ms(c.time())))
		}
	}
	if f.besideKernels > 0 {
		parts = append(parts, fmt.Sprintf("beside kernels the raw rate up is %.3g GB/s", f.besideKernels/1e9))
	}
	return strings.Join(parts, "; ")
}

func ratio[T ~int64](a, b T) float64 { return float64(a) / float64(b) }

func ms(d time.Duration) string { return fmt.Sprintf("%.1f ms", d.Seconds()*1e3) }

func size(n int64) string {
	if n < 1<<30 {
		return fmt.Sprintf("%.2f MiB", float64(n)/(1<<20))
	}
	return fmt.Sprintf("%.2f GiB", float64(n)/(1<<30))
}

var errWrong = errors.New("wrong result")

// expect ends the row unless a checked element is right.
func expect[T comparable](what string, index int, got, want T) {
	if got != want {
		must(fmt.Errorf("%w: element %d of %s is %v, want %v", errWrong, index, what, got, want))
	}
}
