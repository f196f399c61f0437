package inspect_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/residency/residency/device"
	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/inspect"
	"github.com/residency/residency/internal/testdev"
	"github.com/residency/residency/task"
	"github.com/residency/residency/tracker"
)

func (w *world) record(c inspect.TimelineConfig) *inspect.Timeline {
	tl := testdev.Must(inspect.NewTimeline(w.tr, c))(w)
	w.Cleanup(tl.Stop)
	return tl
}

type event struct {
	Ph, Name, Cat string
	Pid, Tid      uint64
	Ts, Dur       float64
	Args          struct {
		Name, From, To, Error string
		Bytes                 int64
	}
}

type trace struct {
	spans     []event
	processes map[uint64]string
	dropped   int
}

// read parses a timeline, and checks what every trace must have.
func (w *world) read(tl *inspect.Timeline) trace {
	w.Helper()
	var text strings.Builder
	if n := testdev.Must(tl.WriteTo(&text))(w); n != int64(text.Len()) {
		w.Errorf("wrote %d bytes, and said %d", text.Len(), n)
	}
	var file struct {
		TraceEvents []event
		OtherData   struct{ Dropped int }
	}
	testdev.OK(w, json.Unmarshal([]byte(text.String()), &file))
	t := trace{processes: map[uint64]string{}, dropped: file.OtherData.Dropped}
	threads, ends := map[uint64]string{}, map[uint64]float64{}
	for _, e := range file.TraceEvents {
		switch {
		case e.Ph == "M" && e.Name == "process_name":
			t.processes[e.Pid] = e.Args.Name
		case e.Ph == "M":
			threads[e.Tid] = e.Args.Name
		case e.Ph != "X" || t.processes[e.Pid] == "" || threads[e.Tid] != e.Cat || e.Ts < ends[e.Tid]-1e-4 || e.Dur < 0:
			w.Errorf("%+v is on no named row, or overlaps another", e)
		default:
			t.spans, ends[e.Tid] = append(t.spans, e), e.Ts+e.Dur
		}
	}
	return t
}

func TestTimelineAgreesWithStats(t *testing.T) {
	w := newWorld(t, "gpu")
	tl := w.record(inspect.TimelineConfig{})
	x, zeros := w.register("x", 2*budget), testdev.Must(tracker.Allocate[byte](w.tr, 512))(t)
	w.lease(w.a, x.ReadWrite(0, 1024)).Release()
	w.lease(w.a, x.Read(1, 513)).Release() // misaligned, so copied within the device
	w.lease(w.b, x.Read(0, 256)).Release()
	w.lease(w.b, zeros.Read(0, 512)).Release()
	w.lease(w.a, x.Read(budget, 2*budget)).Release()
	s := w.snapshot("")
	got, total := map[uint64]map[string]int64{}, map[string]int64{}
	for _, m := range s.Memories {
		got[m.ID] = map[string]int64{}
	}
	for _, e := range w.read(tl).spans {
		if (e.Cat == "peer") != (e.Args.From == "gpu") {
			t.Errorf("%+v has the wrong source", e)
		}
		if e.Cat == "eviction" {
			e.Args.Bytes = 1
		}
		got[e.Pid][e.Cat] += e.Args.Bytes
		total[e.Cat]++
	}
	for _, m := range s.Memories {
		st := m.Stats
		for cat, want := range map[string]int64{
			"upload": st.Uploaded, "download": st.Downloaded, "local": st.Local, "peer": st.Peer, "fill": st.Filled, "eviction": st.Evictions,
		} {
			if got[m.ID][cat] != want || total[cat] == 0 {
				t.Errorf("memory %d: %s comes to %d, want %d", m.ID, cat, got[m.ID][cat], want)
			}
		}
	}
}

func TestTimelineHasSlides(t *testing.T) {
	const window, step = 3 * budget / 4, budget / 16 // two windows do not fit
	w := newWorld(t, "gpu")
	tl, x := w.record(inspect.TimelineConfig{}), w.register("x", 4*budget)
	for lo := 0; lo+window <= x.Len(); lo += step {
		w.lease(w.a, x.Read(lo, lo+window)).Release()
	}
	var shifted, evictions int64
	for _, e := range w.read(tl).spans {
		switch e.Cat {
		case "local":
			shifted += e.Args.Bytes
		case "eviction":
			evictions++
		}
	}
	if s := w.a.Stats(); s.Local == 0 || shifted != s.Local || evictions != s.Evictions {
		t.Errorf("%d B shifted and %d evictions, want %d and %d", shifted, evictions, s.Local, s.Evictions)
	}
}

func TestTimelineHasTasksAndTheirErrors(t *testing.T) {
	w := newWorld(t, "gpu")
	rt := testdev.Must(task.New(w.tr, task.Config{}))(t)
	defer func() { testdev.OK(t, rt.Close(context.Background())) }()
	tl := w.record(inspect.TimelineConfig{Runtimes: []*task.Runtime{rt, rt}})
	k := task.NewProgram(device.Source{Go: map[string]device.Func{"k": func(*device.Call) error { return io.EOF }}}).Kernel("k")
	testdev.Must(rt.Submit(t.Context(), task.Task{Kernel: k, Global: [3]int{1}}))(t)
	testdev.Is(t, "the task", rt.Wait(t.Context()), io.EOF)

	w.a.Device().(*sim.Device).Fail(sim.Fault{Ops: sim.Upload, Late: true})
	_, err := w.a.Acquire(t.Context(), w.register("x", 8).Read(0, 8))
	testdev.Is(t, "the upload", err, sim.ErrInjected)

	s := w.read(tl).spans
	if len(s) != 2 || s[0].Cat != "kernel" || s[0].Name != "k" || !strings.Contains(s[0].Args.Error, "EOF") ||
		s[1].Cat != "upload" || !strings.Contains(s[1].Args.Error, "injected") {
		t.Errorf("got %+v", s)
	}
}

func TestTimelineKeepsTheLatestUntilStopped(t *testing.T) {
	w := newWorld(t, "gpu")
	tl, start := w.record(inspect.TimelineConfig{Limit: 4}), time.Now()
	for i := range 11 {
		if i == 10 {
			tl.Stop()
			w.lease(w.a, w.register("late", 8).Read(0, 8))
		}
		at := start.Add(time.Duration(i) * time.Millisecond)
		tl.Record(inspect.Kernel{Memory: w.a, Name: fmt.Sprint(i), Start: at, End: at.Add(1500 * time.Microsecond)})
	}
	tr := w.read(tl)
	var got []string
	for _, e := range tr.spans {
		got = append(got, fmt.Sprintf("%s at %v for %v on row %d", e.Name, e.Ts, e.Dur, e.Tid-tr.spans[0].Tid))
	}
	want := []string{"6 at 0 for 1500 on row 0", "7 at 1000 for 1500 on row 1", "8 at 2000 for 1500 on row 0", "9 at 3000 for 1500 on row 1"}
	if !slices.Equal(got, want) || tr.dropped != 6 {
		t.Errorf("got %q, with %d dropped", got, tr.dropped)
	}
}

func TestTraceShowsLabelsAsText(t *testing.T) {
	for label, shown := range awkward {
		w := newWorld(t, label)
		tl := w.record(inspect.TimelineConfig{})
		w.lease(w.a, w.register(label, 8).Read(0, 8))
		tl.Record(inspect.Kernel{Memory: w.b, Name: label, Start: time.Now(), Err: errors.New(label)})
		tr := w.read(tl)
		if len(tr.spans) != 2 || len(tr.processes) != 2 || tr.spans[1].Args.Error != shown {
			t.Fatalf("got %+v", tr)
		}
		for _, e := range tr.spans {
			if e.Name != shown || tr.processes[e.Pid] != shown {
				t.Errorf("got %q on %q, want %q", e.Name, tr.processes[e.Pid], shown)
			}
		}
	}
}

func TestTimelineBadInput(t *testing.T) {
	w := newWorld(t, "gpu")
	_, err := inspect.NewTimeline(nil, inspect.TimelineConfig{})
	testdev.Is(t, "no tracker", err, tracker.ErrInvalid)
	for _, c := range []inspect.TimelineConfig{{Limit: -1}, {Runtimes: []*task.Runtime{nil}}} {
		_, err = inspect.NewTimeline(w.tr, c)
		testdev.Is(t, fmt.Sprint(c), err, tracker.ErrInvalid)
	}
	for _, tl := range []*inspect.Timeline{nil, {}, w.record(inspect.TimelineConfig{})} {
		tl.Record(inspect.Kernel{Start: time.Now()})
		tl.Record(inspect.Kernel{Memory: new(tracker.Memory), Start: time.Now()})
		tl.Record(inspect.Kernel{Memory: w.a})
		tl.Stop()
		tl.Record(inspect.Kernel{Memory: w.a, Start: time.Now()})
		if tr := w.read(tl); len(tr.spans) > 0 {
			t.Errorf("recorded %+v", tr.spans)
		}
		r, closed := io.Pipe()
		testdev.OK(t, r.Close())
		_, err = tl.WriteTo(closed)
		testdev.Is(t, "a closed writer", err, io.ErrClosedPipe)
		_, err = tl.WriteTo(nil)
		testdev.Is(t, "no writer", err, tracker.ErrInvalid)
	}
}

func BenchmarkTimelineRecord(b *testing.B) {
	w := newWorld(b, "gpu")
	tl, now := w.record(inspect.TimelineConfig{}), time.Now()
	b.ReportAllocs()
	for b.Loop() {
		tl.Record(inspect.Kernel{Memory: w.a, Name: "blur", Start: now, End: now})
	}
}
