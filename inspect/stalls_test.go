package inspect_test

import (
	"context"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/residency/residency/device"
	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/inspect"
	"github.com/residency/residency/inspect/prom"
	"github.com/residency/residency/internal/testdev"
	"github.com/residency/residency/tracker"
)

// stalled runs f in a bubble, after a device has had three waits for copies that overlap (1,
// 2 and 3 ms), one for an event (5 ms), two prefetches used and one wasted. The host has
// waited 7 ms for a copy.
func stalled(t *testing.T, f func(*world, *inspect.Timeline)) {
	synctest.Test(t, func(t *testing.T) {
		takes := func(ms time.Duration) sim.Link { return sim.Link{Latency: ms * time.Millisecond} }
		dev := sim.New(sim.Config{Timing: &sim.Timing{Upload: takes(1), Local: takes(5), Download: takes(7)}})
		w := &world{TB: t, tr: tracker.New()}
		t.Cleanup(func() { testdev.OK(t, w.tr.Close(context.Background())) })
		w.a = testdev.Must(w.tr.Attach(dev, tracker.Name("gpu"), tracker.Budget(budget)))(t)
		w.handler = inspect.Handler(w.tr, inspect.Config{})
		tl := w.record(inspect.TimelineConfig{Stalls: true})

		var wg sync.WaitGroup
		var x *tracker.Buffer[byte]
		for range 3 {
			x = w.register("x", 8)
			all := x.Read(0, 8)
			wg.Go(func() { w.lease(w.a, all).Release() })
		}
		wg.Wait()

		l := w.lease(w.a, x.ReadWrite(0, 8))
		l.ReleaseAfter(testdev.Must(dev.Queue().Fill(device.Fill{Mem: l.Mem(), Offset: l.Offset(), Size: 8}))(t))
		w.lease(w.a, x.Read(0, 8)).Release()
		w.lease(w.tr.Host(), x.Read(0, 8)).Release()

		for _, used := range []bool{true, true, false} {
			ahead := w.register("ahead", 8)
			testdev.OK(t, w.a.Prefetch(t.Context(), ahead.Read(0, 8)))
			time.Sleep(time.Second)
			if used {
				w.lease(w.a, ahead.Read(0, 8)).Release()
			}
			testdev.OK(t, ahead.Unregister(t.Context()))
		}
		f(w, tl)
	})
}

func TestThePageShowsStalls(t *testing.T) {
	stalled(t, func(w *world, _ *inspect.Timeline) {
		text := strings.Join(strings.Fields(regexp.MustCompile(`<[^>]*>`).ReplaceAllString(w.get(""), " ")), " ")
		for _, want := range []string{
			"copy waits 1 (7 ms)", "Copy waits 3 6 ms", "Event waits 1 5 ms", "Prefetches used 2", "Prefetches wasted 1",
		} {
			if !strings.Contains(text, want) {
				w.Errorf("the page has no %q", want)
			}
		}
		if got := w.snapshot("").Memories[1].Stats; got != w.a.Stats() {
			w.Errorf("the JSON has %+v", got)
		}
	})
}

func TestTheTimelineGivesOverlappingWaitsRowsOfTheirOwn(t *testing.T) {
	stalled(t, func(w *world, tl *inspect.Timeline) {
		tr := w.read(tl)
		waits, rows := map[string][]float64{}, map[uint64]bool{}
		var lastWork uint64
		for _, e := range tr.spans {
			if !strings.HasSuffix(e.Cat, " wait") {
				lastWork = max(lastWork, e.Tid)
				continue
			}
			key := tr.processes[e.Pid] + ", " + e.Cat + ", " + e.Name
			waits[key], rows[e.Tid] = append(waits[key], e.Dur), true
		}
		for key, want := range map[string][]float64{
			"gpu, copy wait, x": {1000, 2000, 3000}, "gpu, event wait, x": {5000}, "host, copy wait, x": {7000},
		} {
			if slices.Sort(waits[key]); !slices.Equal(waits[key], want) {
				w.Errorf("%s: %v µs, want %v", key, waits[key], want)
			}
		}
		if len(waits) != 3 || len(rows) != 5 {
			w.Errorf("the waits %v are on %d rows, want 5", waits, len(rows))
		}
		for row := range rows {
			if row < lastWork {
				w.Errorf("the waits of row %d come before the work of row %d", row, lastWork)
			}
		}
	})
}

func TestTheCollectorShowsStalls(t *testing.T) {
	stalled(t, func(w *world, _ *inspect.Timeline) {
		reg := prometheus.NewPedanticRegistry()
		reg.MustRegister(prom.NewCollector(w.tr, prom.Config{}))
		var got []string
		for _, f := range testdev.Must(reg.Gather())(w) {
			for _, m := range f.GetMetric() {
				series := strings.TrimPrefix(f.GetName(), "residency_")
				for _, l := range m.GetLabel() {
					if l.GetName() != "id" {
						series += " " + l.GetName() + "=" + l.GetValue()
					}
				}
				got = append(got, fmt.Sprint(series, " ", m.GetCounter().GetValue()))
			}
		}
		want := []string{
			"prefetches_total memory=gpu outcome=used 2",
			"prefetches_total memory=gpu outcome=wasted 1",
			"stall_seconds_total cause=copy memory=gpu 0.006",
			"stall_seconds_total cause=copy memory=host 0.007",
			"stall_seconds_total cause=event memory=gpu 0.005",
			"stall_seconds_total cause=event memory=host 0",
			"stalls_total cause=copy memory=gpu 3",
			"stalls_total cause=copy memory=host 1",
			"stalls_total cause=event memory=gpu 1",
			"stalls_total cause=event memory=host 0",
		}
		for _, series := range want {
			if !slices.Contains(got, series) {
				w.Errorf("no %q in %q", series, got)
			}
		}
	})
}
