// Package prom exports a tracker's statistics to Prometheus. It is a package of
// its own so that other programs do not link the client.
package prom

import (
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/residency/residency/internal/engine"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/residency/residency/inspect/internal/display"
	"github.com/residency/residency/tracker"
)

// Config describes a collector.
type Config struct {
	// Labels adds the residency_label_ metrics, which are 16 series for each
	// buffer label on each device.
	Labels bool
}

// NewCollector returns a collector that reads t's memories at each scrape. Its
// metrics start with residency_, and have the labels memory, a name that several
// may share, and id, which is the memory's own.
//
// To register collectors for several trackers, tell them apart with
// prometheus.WrapRegistererWith. Registering one for a nil tracker fails.
func NewCollector(t *tracker.Tracker, c Config) prometheus.Collector {
	if t.Host() == nil {
		return invalid{prometheus.NewInvalidDesc(fmt.Errorf("prom: no tracker: %w", tracker.ErrInvalid))}
	}
	return &collector{t, c}
}

type invalid struct{ desc *prometheus.Desc }

func (i invalid) Describe(ch chan<- *prometheus.Desc) { ch <- i.desc }
func (invalid) Collect(chan<- prometheus.Metric)      {}

// A family has the metrics that memories and labels have in common.
type family struct {
	peak, hits, misses, evictions, waits, waitTime, copied, copyTime, filled *prometheus.Desc
}

func desc(name, help string, labels ...string) *prometheus.Desc {
	return prometheus.NewDesc("residency_"+name, help, append([]string{"memory", "id"}, labels...), nil)
}

func newFamily(prefix, peakHelp string, labels ...string) family {
	byLink := append(slices.Clip(labels), "link")
	return family{
		peak:      desc(prefix+"peak_bytes", peakHelp, labels...),
		hits:      desc(prefix+"hits_total", "Accesses that needed no allocation and no copy.", labels...),
		misses:    desc(prefix+"misses_total", "Accesses that needed an allocation or a copy.", labels...),
		evictions: desc(prefix+"evictions_total", "Replicas evicted for room.", labels...),
		waits:     desc(prefix+"waits_total", "Waits for a lease or for room.", labels...),
		waitTime:  desc(prefix+"wait_seconds_total", "Time spent waiting for a lease or for room.", labels...),
		copied:    desc(prefix+"copied_bytes_total", "Bytes copied, by link.", byLink...),
		copyTime:  desc(prefix+"copy_seconds_total", "Time spent copying, by link.", byLink...),
		filled:    desc(prefix+"filled_bytes_total", "Bytes filled with zeros instead of being uploaded.", labels...),
	}
}

func (f *family) all() []*prometheus.Desc {
	return []*prometheus.Desc{f.peak, f.hits, f.misses, f.evictions, f.waits, f.waitTime, f.copied, f.copyTime, f.filled}
}

var (
	budget     = desc("budget_bytes", "The most bytes that may be taken from the driver.")
	usage      = desc("usage_bytes", "Where the budget is. The states add up to it.", "state")
	stranded   = desc("stranded_bytes", "Cached bytes that Trim cannot return, since they share driver allocations with bytes in use.")
	perMemory  = newFamily("", "The most bytes ever taken from the driver.")
	stalls     = desc("stalls_total", "Waits for copies, or for the events of earlier leases.", "cause")
	stallTime  = desc("stall_seconds_total", "Time spent waiting for copies or events. Waits that overlap each count in full.", "cause")
	prefetches = desc("prefetches_total", "Prefetched replicas that were then acquired, or else freed first.", "outcome")
	labelBytes = desc("label_bytes", "Bytes in the replicas of buffers with this label.", "label")
	perLabel   = newFamily("label_", "The most that residency_label_bytes has been.", "label")
)

type collector struct {
	tracker *tracker.Tracker
	config  Config
}

func (c *collector) Describe(ch chan<- *prometheus.Desc) {
	all := append(perMemory.all(), budget, usage, stranded, stalls, stallTime, prefetches)
	if c.config.Labels {
		all = append(append(all, perLabel.all()...), labelBytes)
	}
	for _, d := range all {
		ch <- d
	}
}

func (c *collector) Collect(ch chan<- prometheus.Metric) {
	host, disk := c.tracker.Host(), c.tracker.Disk()
	for _, m := range append([]*tracker.Memory{host, disk}, c.tracker.Memories()...) {
		id, stats := (*engine.Memory)(m).ID(), m.Stats()
		out := sink{ch, []string{display.Text(id.Name), strconv.FormatUint(id.Serial, 10)}, onDevice}
		switch {
		case m == disk && stats == tracker.Stats{}:
			continue
		case m == disk:
			out.kind = onDisk
		case m == host && stats.Peak == 0:
			out.kind = onPlainHost
		case m == host:
			out.kind = onHost
		}
		out.memory(stats)
		if c.config.Labels {
			for label, s := range m.LabelStats() {
				out.with(display.Key(label)).label(s)
			}
		}
	}
}

// A sink sends series that share their first labels.
type sink struct {
	ch     chan<- prometheus.Metric
	labels []string
	kind   kind
}

// A kind says which series a memory has.
type kind uint8

const (
	onDevice    kind = iota // all
	onHost                  // none for its links, whose copies count at their other ends
	onPlainHost             // before it has taken memory: only hits, misses, waits and stalls
	onDisk                  // the spill file's space, and reads and writes
)

func (s sink) with(label string) sink {
	s.labels = append(slices.Clip(s.labels), label)
	return s
}

func (s sink) gauge(d *prometheus.Desc, v int64) {
	s.ch <- prometheus.MustNewConstMetric(d, prometheus.GaugeValue, float64(v), s.labels...)
}

func (s sink) counter(d *prometheus.Desc, v float64) {
	s.ch <- prometheus.MustNewConstMetric(d, prometheus.CounterValue, v, s.labels...)
}

func (s sink) memory(st tracker.Stats) {
	s.counts(&perMemory, st.Peak, st.Counts)
	if s.kind == onDisk {
		s.spillFile(st.Usage)
		return
	}
	s.stall("copy", st.CopyWaits, st.CopyWaitTime)
	s.stall("event", st.EventWaits, st.EventWaitTime)
	if s.kind == onPlainHost {
		return
	}
	s.with("used").counter(prefetches, float64(st.PrefetchesUsed))
	s.with("wasted").counter(prefetches, float64(st.PrefetchesWasted))
	s.gauge(budget, st.Budget)
	s.gauge(stranded, st.Stranded)
	for state, bytes := range map[string]int64{
		"leased": st.Leased, "held": st.Held, "locked": st.Locked, "staging": st.Staging,
		"idle": st.Idle, "cached": st.Cached, "others": st.Others, "free": st.Free,
	} {
		s.with(state).gauge(usage, bytes)
	}
}

func (s sink) spillFile(u tracker.Usage) {
	s.with("held").gauge(usage, u.Held)
	if u.Budget > 0 {
		s.gauge(budget, u.Budget)
		s.with("free").gauge(usage, u.Free)
	}
}

func (s sink) stall(cause string, waits int64, took time.Duration) {
	s = s.with(cause)
	s.counter(stalls, float64(waits))
	s.counter(stallTime, took.Seconds())
}

func (s sink) label(st tracker.LabelStats) {
	s.counts(&perLabel, st.Peak, st.Counts)
	if s.kind == onDevice || s.kind == onHost {
		s.gauge(labelBytes, st.Bytes)
	}
}

func (s sink) counts(f *family, peak int64, c tracker.Counts) {
	if s.kind == onDisk {
		s.link(f, "read", c.Downloaded, c.DownloadTime)
		s.link(f, "write", c.Uploaded, c.UploadTime)
		return
	}
	s.counter(f.hits, float64(c.Hits))
	s.counter(f.misses, float64(c.Misses))
	s.counter(f.waits, float64(c.Waits))
	s.counter(f.waitTime, c.WaitTime.Seconds())
	if s.kind == onPlainHost {
		return
	}
	s.gauge(f.peak, peak)
	s.counter(f.evictions, float64(c.Evictions))
	s.counter(f.filled, float64(c.Filled))
	s.link(f, "local", c.Local, c.LocalTime)
	if s.kind == onDevice {
		s.link(f, "upload", c.Uploaded, c.UploadTime)
		s.link(f, "download", c.Downloaded, c.DownloadTime)
		s.link(f, "peer", c.Peer, c.PeerTime)
	}
}

func (s sink) link(f *family, name string, bytes int64, took time.Duration) {
	s = s.with(name)
	s.counter(f.copied, float64(bytes))
	s.counter(f.copyTime, took.Seconds())
}
