package inspect_test

import (
	"bytes"
	"context"
	"encoding/json"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/residency/residency/device/sim"
	"github.com/residency/residency/inspect"
	"github.com/residency/residency/internal/testdev"
	"github.com/residency/residency/tracker"
)

const chunk = 64 << 10

// newDiskWorld returns a world whose one device holds one chunk, and a file of four.
func newDiskWorld(t *testing.T, opts ...tracker.Option) (*world, *tracker.Buffer[byte]) {
	f := testdev.Must(os.Create(filepath.Join(t.TempDir(), "data")))(t)
	t.Cleanup(func() { testdev.OK(t, f.Close()) })
	testdev.OK(t, f.Truncate(4*chunk))
	w := &world{TB: t, tr: tracker.New(opts...)}
	t.Cleanup(func() { testdev.OK(t, w.tr.Close(context.Background())) })
	w.a = testdev.Must(w.tr.Attach(sim.New(sim.Config{}), tracker.Name("gpu"), tracker.Budget(chunk)))(t)
	w.handler = inspect.Handler(w.tr, inspect.Config{})
	return w, testdev.Must(tracker.RegisterFile[byte](w.tr, f, 0, 4*chunk))(t)
}

func (w *world) pageSays(texts ...string) {
	w.Helper()
	page := w.get("")
	for _, text := range texts {
		if !strings.Contains(page, text) {
			w.Errorf("the page lacks %q:\n%s", text, page)
		}
	}
}

func TestFileOnThePage(t *testing.T) {
	w, file := newDiskWorld(t)
	w.pageSays(`<span class="text" title="disk">`, "<dt>Read</dt><dd>0 B")
	w.lease(w.a, file.ReadWrite(0, chunk)).Release()
	w.lease(w.tr.Host(), file.Read(chunk, 2*chunk)).Release()

	var s struct {
		snapshot
		Disk uint64
	}
	testdev.OK(t, json.Unmarshal([]byte(w.get("format=json")), &s))
	if len(s.Memories) != 3 || s.Memories[2].ID != s.Disk || s.Memories[2].Stats.Downloaded != 2*chunk {
		t.Fatalf("%+v", s)
	}
	host, gpu := s.Memories[0].ID, s.Memories[1].ID
	want := []span{
		{host, "allocated", chunk, 2 * chunk}, {host, "valid", chunk, 2 * chunk},
		{s.Disk, "valid", chunk, 4 * chunk},
		{gpu, "allocated", 0, chunk}, {gpu, "dirty", 0, chunk},
	}
	if got := s.Buffers[0].Spans; !slices.Equal(got, want) {
		t.Errorf("got  %v\nwant %v", got, want)
	}
	w.pageSays(`<h2 class="text" title="host">`, "<b>64 KiB</b> of ", "<dt>Read</dt><dd>128 KiB")
}

func TestSpillOnThePage(t *testing.T) {
	w, _ := newDiskWorld(t, tracker.HostBudget(4*chunk), tracker.SpillDir(t.TempDir()), tracker.SpillLimit(1<<20))
	buf := testdev.Must(tracker.Allocate[byte](w.tr, chunk))(t)
	w.lease(w.tr.Host(), buf.Write(0, chunk)).Release()
	testdev.OK(t, w.tr.Host().Evict(t.Context(), buf))
	w.pageSays("</b> of 256 KiB", "<b>64 KiB</b> of 1 MiB in the spill file", "<dt>Written</dt><dd>64 KiB")
}

func TestUnusedDiskIsLeftOut(t *testing.T) {
	w := newWorld(t, "gpu")
	w.mixed()
	if page, data := w.get(""), w.get("format=json"); strings.Contains(strings.ToLower(page+data), "disk") || strings.Count(page, "<article") != 2 {
		t.Error(page, data)
	}
}

func TestDiskInTheTimeline(t *testing.T) {
	w, file := newDiskWorld(t)
	tl := w.record(inspect.TimelineConfig{})
	w.lease(w.a, file.ReadWrite(0, chunk)).Release()
	w.lease(w.tr.Host(), file.ReadWrite(chunk, 3*chunk)).Release()
	testdev.OK(t, file.Flush(t.Context()))

	var text bytes.Buffer
	testdev.Must(tl.WriteTo(&text))(t)
	var all struct {
		TraceEvents []struct {
			event
			Args struct {
				From, To string
				Bytes    int64
			}
		}
	}
	testdev.OK(t, json.Unmarshal(text.Bytes(), &all))
	names, got := w.read(tl).processes, map[string]int64{}
	for _, e := range all.TraceEvents {
		if e.Ph == "X" {
			got[names[e.Pid]+" "+e.Cat+" "+e.Args.From+">"+e.Args.To] += e.Args.Bytes
		}
	}
	want := map[string]int64{
		"disk read >gpu": chunk, "gpu upload disk>": chunk, "disk read >host": 2 * chunk,
		"disk write gpu>": chunk, "gpu download >disk": chunk, "disk write host>": 2 * chunk,
	}
	if !maps.Equal(got, want) {
		t.Errorf("got  %v\nwant %v", got, want)
	}
}
