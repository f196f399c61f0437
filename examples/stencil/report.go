package main

import (
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/residency/residency/device"
	"github.com/residency/residency/examples/support/backend"
	"github.com/residency/residency/tracker"
)

func printLine(w io.Writer, label, format string, args ...any) {
	_, _ = fmt.Fprintf(w, "%-9s %s\n", label, fmt.Sprintf(format, args...))
}

func printPlan(w io.Writer, name string, devs []device.Device, p plan) {
	if name == "auto" {
		name = devs[0].Info().Backend + " (auto)"
	}
	printLine(w, "backend", "%s", name)
	for i, d := range devs {
		printLine(w, fmt.Sprint("device ", i), "%s: %s", d.Info().Backend, d.Info().Name)
	}
	printLine(w, "data", "%v: two %dx%d pictures, in %d-row tiles",
		backend.Size(p.dataSize()), p.stride/4, p.height, p.tileRows)
	printLine(w, "budget", "%v each, together %.0f%% of the data",
		backend.Size(p.budget), 100*float64(p.budget)*float64(p.devices)/float64(p.dataSize()))
}

func printStats(w io.Writer, memories []*tracker.Memory) {
	for i, m := range memories {
		s := m.Stats()
		printLine(w, fmt.Sprint("device ", i), "moved %v up, %v down, %v on devices; %d hits, %d misses, %d evictions; peak %v",
			backend.Size(s.Uploaded), backend.Size(s.Downloaded), backend.Size(s.Local+s.Peer),
			s.Hits, s.Misses, s.Evictions, backend.Size(s.Peak))
	}
}

// A progress redraws a bar on a terminal. Elsewhere it prints a line for each
// quarter of the work.
type progress struct {
	w        io.Writer
	total    int
	terminal bool
	shown    int // the last part that was shown
}

func newProgress(w io.Writer, total int) *progress {
	p := &progress{w: w, total: total}
	if f, ok := w.(*os.File); ok {
		info, err := f.Stat()
		p.terminal = err == nil && info.Mode()&os.ModeCharDevice != 0
	}
	return p
}

func (p *progress) update(done int) {
	const width = 40
	if p.terminal {
		p.shown = width * done / p.total
		_, _ = fmt.Fprintf(p.w, "\r%-9s [%-*s] %d/%d", "step", width, strings.Repeat("#", p.shown), done, p.total)
	} else if quarter := 4 * done / p.total; quarter > p.shown {
		p.shown = quarter
		printLine(p.w, "step", "%d/%d", done, p.total)
	}
}

// end finishes the bar's line.
func (p *progress) end() {
	if p.terminal && p.total > 0 {
		_, _ = fmt.Fprintln(p.w)
	}
}
