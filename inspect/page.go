package inspect

import (
	"cmp"
	_ "embed"
	"fmt"
	"html/template"
	"slices"
	"strings"
	"sync"
)

var (
	//go:embed page.html
	pageHTML string
	//go:embed page.css
	pageCSS string
)

var pageTemplate = sync.OnceValue(func() *template.Template {
	return template.Must(template.New("page").Funcs(template.FuncMap{
		"css":      func() template.CSS { return template.CSS(pageCSS) },
		"bytes":    formatBytes,
		"count":    formatCount,
		"duration": formatDuration,
		"hitRate":  formatHitRate,
		"rate":     formatRate,
	}).Parse(pageHTML))
})

// A page is a snapshot laid out for the template.
type page struct {
	Query                             query
	States                            []string
	Host                              memoryInfo
	Cards                             []deviceCard // the host if it has a budget or replicas, then the devices
	HasDevices                        bool
	Disk                              *memoryInfo // nil unless it is in use
	Rows                              []bufferRow
	Total, Matched, First, Last       int64
	Previous, Next, Live, JSON, Trace string // links, empty where there is none

	names map[uint64]string // of the memories, each different
}

type deviceCard struct {
	memoryInfo
	IsHost     bool
	Parts      []budgetPart
	Used       int64       // by this process
	Top        []labelInfo // those with the most bytes
	MoreLabels int64
}

type budgetPart struct {
	Name  string
	Bytes int64
}

type bufferRow struct {
	bufferInfo
	Bars      []bar
	Listed    []listedSpan // only where the query names this buffer
	MoreSpans int64
}

type listedSpan struct {
	spanInfo
	Name string
	Size int64
}

// What is past these limits is left to the JSON form.
const (
	topLabels   = 4
	listedSpans = 200
)

func newPage(s *snapshot, q query, hasTimeline bool) *page {
	p := &page{
		Query: q, States: []string{"resident", "dirty", "leased", "lost"}, Host: s.Memories[0],
		Total: int64(s.Total), Matched: int64(s.Matched), names: distinctNames(s.Memories),
	}
	for _, m := range s.Memories {
		switch m.Name = p.names[m.ID]; {
		case m.ID == s.Disk:
			p.Disk = &m
		case m.ID != p.Host.ID:
			p.Cards, p.HasDevices = append(p.Cards, newDeviceCard(m)), true
		case m.Stats.Peak > 0:
			card := newDeviceCard(m)
			card.IsHost = true
			p.Cards = append(p.Cards, card)
		}
	}
	for _, b := range s.Buffers {
		p.Rows = append(p.Rows, p.newRow(b))
	}
	p.addLinks(hasTimeline)
	return p
}

// distinctNames adds its id to the name of each memory that shares one.
func distinctNames(ms []memoryInfo) map[uint64]string {
	uses := map[string]int{}
	for _, m := range ms {
		uses[m.Name]++
	}
	names := map[uint64]string{}
	for _, m := range ms {
		if names[m.ID] = m.Name; uses[m.Name] > 1 {
			names[m.ID] = fmt.Sprintf("%s (%d)", m.Name, m.ID)
		}
	}
	return names
}

// name also serves for a memory that was detached while the snapshot was taken.
func (p *page) name(memory uint64) string {
	if name, ok := p.names[memory]; ok || memory == 0 {
		return name
	}
	return fmt.Sprintf("(%d)", memory)
}

func newDeviceCard(m memoryInfo) deviceCard {
	u := m.Stats.Usage
	c := deviceCard{memoryInfo: m, Parts: []budgetPart{
		{"leased", u.Leased}, {"held", u.Held}, {"locked", u.Locked}, {"staging", u.Staging},
		{"idle", u.Idle}, {"cached", u.Cached}, {"others", u.Others}, {"free", u.Free},
	}}
	c.Used = u.Budget - u.Others - u.Free
	labels := slices.SortedStableFunc(slices.Values(m.Labels), func(a, b labelInfo) int {
		return cmp.Or(cmp.Compare(b.Bytes, a.Bytes), cmp.Compare(b.Peak, a.Peak))
	})
	c.Top = labels[:min(len(labels), topLabels)]
	c.MoreLabels = int64(len(labels) - len(c.Top))
	return c
}

func (p *page) newRow(b bufferInfo) bufferRow {
	row := bufferRow{bufferInfo: b, Bars: drawBars(b, p.Host.ID)}
	for i := range row.Bars {
		row.Bars[i].Name = p.name(row.Bars[i].memory)
	}
	if p.Query.ID != 0 {
		for _, s := range b.Spans[:min(len(b.Spans), listedSpans)] {
			row.Listed = append(row.Listed, listedSpan{s, p.name(s.Memory), s.Hi - s.Lo})
		}
		row.MoreSpans = int64(len(b.Spans) - len(row.Listed))
	}
	return row
}

func (p *page) addLinks(hasTimeline bool) {
	with := func(change func(*query)) string {
		q := p.Query
		change(&q)
		return q.link()
	}
	size, offset := p.Query.pageSize(), min(p.Query.Offset, p.Matched)
	p.First, p.Last = offset+1, min(offset+size, p.Matched)
	if offset > 0 {
		p.Previous = with(func(q *query) { q.Offset = max(0, offset-size) })
	}
	if p.Last < p.Matched {
		p.Next = with(func(q *query) { q.Offset = p.Last })
	}
	p.Live = with(func(q *query) {
		if q.Refresh = 0; p.Query.Refresh == 0 {
			q.Refresh = 2
		}
	})
	p.JSON = with(func(q *query) { q.Format, q.Refresh = "json", 0 })
	if hasTimeline {
		p.Trace = query{Format: "trace"}.link()
	}
}

// LabelLink returns the link to the buffers with a label.
func (p *page) LabelLink(label string) string {
	return query{Text: strings.TrimSuffix(label, "…"), Refresh: p.Query.Refresh}.link()
}

// BufferLink returns the link to one buffer.
func (p *page) BufferLink(id uint64) string {
	return query{ID: int64(id), Refresh: p.Query.Refresh}.link()
}
