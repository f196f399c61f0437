package inspect

import (
	"cmp"
	"slices"
	"strings"

	"github.com/residency/residency/internal/engine"
	"github.com/residency/residency/internal/observe"

	"github.com/residency/residency/inspect/internal/display"
	"github.com/residency/residency/tracker"
)

// A snapshot is the JSON form, and all that the page is made from. Its texts are
// ready to show. Its parts are read one after another, with the tracker running.
type snapshot struct {
	Memories []memoryInfo // the host first, and the disk last if it is in use
	Disk     uint64       `json:",omitempty"` // the ID of the disk, if it is listed
	Total    int          // buffers
	Matched  int          // buffers that the query selects
	Buffers  []bufferInfo // one page of those
}

type memoryInfo struct {
	ID     uint64
	Name   string
	Stats  tracker.Stats
	Labels []labelInfo // by name
}

type labelInfo struct {
	Label string
	tracker.LabelStats
}

type bufferInfo struct {
	ID       uint64
	Label    string
	Size     int64
	Spans    []spanInfo // by memory, kind and position; those of one memory and kind do not touch
	Complete bool       // whether Spans has them all
}

type spanInfo struct {
	Memory uint64 // zero for lost bytes
	Kind   spanKind
	Lo, Hi int64
}

type spanKind observe.SpanKind

func (k spanKind) String() string {
	return [...]string{"allocated", "valid", "dirty", "read-leased", "write-leased", "lost"}[k]
}

func (k spanKind) MarshalText() ([]byte, error) { return []byte(k.String()), nil }

// maxSpans bounds one response. The buffers in it get equal shares.
const maxSpans = 1 << 17

func takeSnapshot(t *tracker.Tracker, q query) *snapshot {
	all := (*engine.Tracker)(t).Buffers()
	s := &snapshot{Total: len(all), Buffers: []bufferInfo{}}
	all = slices.DeleteFunc(all, func(b *engine.Buffer) bool { return !q.selects(b) })
	s.Matched = len(all)
	all = all[min(q.Offset, int64(len(all))):]
	all = all[:min(q.pageSize(), int64(len(all)))]
	for _, b := range all {
		if spans, complete, ok := b.Spans(maxSpans / len(all)); ok {
			s.Buffers = append(s.Buffers, bufferInfo{b.ID, display.Text(b.Label), b.Size(), mergeSpans(spans), complete})
		}
	}
	for _, m := range append([]*tracker.Memory{t.Host()}, t.Memories()...) {
		s.Memories = append(s.Memories, describeMemory(m))
	}
	if disk := describeMemory(t.Disk()); disk.Stats != (tracker.Stats{}) || s.hasSpansIn(disk.ID) {
		s.Memories, s.Disk = append(s.Memories, disk), disk.ID
	}
	return s
}

func (s *snapshot) hasSpansIn(memory uint64) bool {
	return slices.ContainsFunc(s.Buffers, func(b bufferInfo) bool {
		return slices.ContainsFunc(b.Spans, func(span spanInfo) bool { return span.Memory == memory })
	})
}

func (q query) selects(b *engine.Buffer) bool {
	switch {
	case q.ID != 0 && b.ID != uint64(q.ID), q.Text != "" && !strings.Contains(display.Text(b.Label), q.Text):
		return false
	case q.State == "":
		return true
	}
	kinds := states[q.State]
	spans, complete, ok := b.Spans(maxSpans)
	return ok && (!complete || slices.ContainsFunc(spans, func(s observe.Span) bool { return slices.Contains(kinds, s.Kind) }))
}

func mergeSpans(spans []observe.Span) []spanInfo {
	out := make([]spanInfo, len(spans))
	for i, s := range spans {
		out[i] = spanInfo{s.Memory.Serial, spanKind(s.Kind), s.Bytes.Lo, s.Bytes.Hi}
	}
	slices.SortFunc(out, func(a, b spanInfo) int {
		return cmp.Or(cmp.Compare(a.Memory, b.Memory), cmp.Compare(a.Kind, b.Kind), cmp.Compare(a.Lo, b.Lo), cmp.Compare(a.Hi, b.Hi))
	})
	merged := out[:0]
	for _, s := range out {
		if n := len(merged) - 1; n >= 0 && merged[n].Memory == s.Memory && merged[n].Kind == s.Kind && s.Lo <= merged[n].Hi {
			merged[n].Hi = max(merged[n].Hi, s.Hi)
		} else {
			merged = append(merged, s)
		}
	}
	return merged
}

func describeMemory(m *tracker.Memory) memoryInfo {
	id := (*engine.Memory)(m).ID()
	info := memoryInfo{ID: id.Serial, Name: display.Text(id.Name), Stats: m.Stats(), Labels: []labelInfo{}}
	for label, stats := range m.LabelStats() {
		info.Labels = append(info.Labels, labelInfo{display.Text(label), stats})
	}
	slices.SortFunc(info.Labels, func(a, b labelInfo) int { return cmp.Compare(a.Label, b.Label) })
	return info
}
