package inspect

import (
	"cmp"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/residency/residency/internal/engine"
	"github.com/residency/residency/internal/observe"

	"github.com/residency/residency/inspect/internal/display"
	"github.com/residency/residency/task"
	"github.com/residency/residency/tracker"
)

// TimelineConfig describes a timeline. A zero field takes its default.
type TimelineConfig struct {
	// Limit is how many records are kept; the oldest go first. The default is
	// 65,536, which take about 11 MB.
	Limit int
	// Runtimes have their kernels recorded.
	Runtimes []*task.Runtime
	// Stalls also records the waits for copies and for events. Most misses have one, so
	// the same Limit covers less time.
	Stalls bool
}

const defaultLimit = 1 << 16

// A Timeline keeps a tracker's latest copies, kernels and evictions, as timed by
// the host. A nil Timeline records nothing.
type Timeline struct {
	// Immutable.
	host, disk uint64 // their serials
	limit      int
	stalls     bool

	// mu guards what follows.
	mu    sync.Mutex
	stop  func()   // nil once stopped
	ring  []record // grows to limit; then the oldest is at total % limit
	total int64    // records ever added
}

// A record is an observe.Record whose texts are ready to show, so that it keeps no
// huge label or error alive.
type record struct {
	track        track
	memory, from observe.MemoryID // whose track it is on; the source of a copy, unless the track implies it
	to           string           // likewise, the name of its destination
	name, err    string
	bytes        int64
	start        time.Time
	duration     time.Duration
}

// A track is a kind of work, or of waiting, on one memory.
type track uint8

const (
	kernels track = iota
	uploads
	downloads
	localCopies
	peerCopies
	reads
	writes
	fills
	evictions
	copyWaits
	eventWaits
	tracks // their number
)

func (t track) String() string {
	return [tracks]string{"kernel", "upload", "download", "local", "peer", "read", "write", "fill", "eviction", "copy wait", "event wait"}[t]
}

// NewTimeline starts recording t, until Stop. A nil tracker or runtime, or a
// negative limit, gives tracker.ErrInvalid.
func NewTimeline(t *tracker.Tracker, c TimelineConfig) (*Timeline, error) {
	switch {
	case t.Host() == nil:
		return nil, invalid("no tracker")
	case c.Limit < 0:
		return nil, invalid("a limit of %d records", c.Limit)
	case slices.Contains(c.Runtimes, nil):
		return nil, invalid("a nil runtime")
	}
	tl := &Timeline{
		host: (*engine.Memory)(t.Host()).ID().Serial, disk: (*engine.Memory)(t.Disk()).ID().Serial,
		limit: cmp.Or(c.Limit, defaultLimit), stalls: c.Stalls,
	}
	tl.mu.Lock() // records may arrive at once
	defer tl.mu.Unlock()
	runtimes := slices.Clone(c.Runtimes)
	tl.stop = (*engine.Tracker)(t).Observers().Add(func(r observe.Record) {
		if rt, isKernel := r.Runtime.(*task.Runtime); !isKernel || slices.Contains(runtimes, rt) {
			tl.add(r)
		}
	})
	return tl, nil
}

func invalid(format string, args ...any) error {
	return fmt.Errorf("inspect: %s: %w", fmt.Sprintf(format, args...), tracker.ErrInvalid)
}

// A Kernel is one run of a kernel that the program launched itself.
type Kernel struct {
	Memory     *tracker.Memory // where it ran
	Name       string
	Start, End time.Time
	Err        error
}

// Record adds a kernel that has ended. It ignores one with no Memory or no Start,
// and takes an End before Start to be Start.
func (tl *Timeline) Record(k Kernel) {
	on := (*engine.Memory)(k.Memory).ID()
	if tl == nil || on.Serial == 0 || k.Start.IsZero() {
		return
	}
	tl.add(observe.Record{
		Kind: observe.Kernel, Memory: on, Name: k.Name,
		Start: k.Start, Duration: k.End.Sub(k.Start), Err: k.Err,
	})
}

func (tl *Timeline) add(h observe.Record) {
	if !tl.stalls && (h.Kind == observe.CopyWait || h.Kind == observe.EventWait) {
		return
	}
	r := record{memory: h.Memory, name: display.Text(h.Name), bytes: h.Bytes, start: h.Start, duration: max(0, h.Duration)}
	if h.Err != nil {
		r.err = display.Text(h.Err.Error())
	}
	switch {
	case h.Kind == observe.Kernel:
		r.track = kernels
	case h.Kind == observe.Eviction:
		r.track = evictions
	case h.Kind == observe.CopyWait:
		r.track = copyWaits
	case h.Kind == observe.EventWait:
		r.track = eventWaits
	case h.From.Serial == 0:
		r.track = fills
	case h.From.Serial == h.Memory.Serial:
		r.track = localCopies
	case h.From.Serial == tl.disk || h.Memory.Serial == tl.disk:
		tl.addDiskCopy(r, h.From, h.Memory)
		return
	case h.From.Serial == tl.host:
		r.track = uploads
	case h.Memory.Serial == tl.host:
		r.track, r.memory = downloads, h.From // as in Stats
	default:
		r.track, r.from = peerCopies, h.From
	}
	tl.keep(r)
}

// addDiskCopy puts r on a track of the disk, and as in Stats also on that of a device at its other end.
func (tl *Timeline) addDiskCopy(r record, from, to observe.MemoryID) {
	onDisk, other := r, r
	if from.Serial == tl.disk {
		onDisk.track, onDisk.memory, onDisk.to = reads, from, to.Name
		other.track, other.memory, other.from = uploads, to, from
	} else {
		onDisk.track, onDisk.memory, onDisk.from = writes, to, from
		other.track, other.memory, other.to = downloads, from, to.Name
	}
	if tl.keep(onDisk); other.memory.Serial != tl.host {
		tl.keep(other)
	}
}

func (tl *Timeline) keep(r record) {
	tl.mu.Lock()
	defer tl.mu.Unlock()
	switch {
	case tl.stop == nil:
		return
	case len(tl.ring) < tl.limit:
		tl.ring = append(tl.ring, r)
	default:
		tl.ring[tl.total%int64(tl.limit)] = r
	}
	tl.total++
}

// Stop ends the recording, and keeps what was recorded. A second call does nothing.
func (tl *Timeline) Stop() {
	if tl == nil {
		return
	}
	tl.mu.Lock()
	stop := tl.stop
	tl.stop = nil
	tl.mu.Unlock()
	if stop != nil {
		stop()
	}
}

// records returns a copy of the ring, and how many records have fallen out of it.
func (tl *Timeline) records() (rs []record, dropped int64) {
	if tl == nil {
		return nil, 0
	}
	tl.mu.Lock()
	defer tl.mu.Unlock()
	return slices.Clone(tl.ring), tl.total - int64(len(tl.ring))
}
