package share

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"reflect"
	"slices"
	"time"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/engine"
	"github.com/residency/residency/internal/engine/coherence"
	"github.com/residency/residency/internal/handover"
	"github.com/residency/residency/internal/hostmem"
	"github.com/residency/residency/internal/shm"
	"github.com/residency/residency/tracker"
)

// A buffer on a device is a segment and up to three descriptors, which each holder gives to newcomers.
// Nobody owns them, so what they stand for lasts exactly until the last holder has closed or died.
const (
	memoryFile = iota
	// The tables would take an eighth of the elements' number in bytes for each holder. In a file
	// with no name they take only the pages that are touched, and no filesystem can be full.
	tablesFile
	pledgeFile // on the creator's shared budget, if it has one
)

// A holder is one process's side of a buffer on a device. It is that buffer's backing. One goroutine
// sets it up, and after that only close changes it.
type holder struct {
	tracker *engine.Tracker
	memory  *engine.Memory
	budget  *member // nil unless the memory's is shared
	layout  layout
	config  engine.BufferConfig
	origin  origin // as this process would make it
	self    shm.Process
	token   uint64 // names its socket

	// Each is zero until it is had.
	seg     *shm.Segment
	files   []*os.File
	mapped  shm.Mapping // the tables
	home    *coherence.DeviceHome
	unserve func() // ends the serving of files
}

func newHolder(ctx context.Context, t *tracker.Tracker, l layout, name string, c config) (*holder, error) {
	if t == nil {
		return nil, errNilTracker
	}
	h := &holder{tracker: (*engine.Tracker)(t), memory: (*engine.Memory)(c.home), layout: l, token: rand.Uint64()}
	err := h.tracker.CheckHome(ctx, h.memory)
	if err != nil {
		return nil, err
	}
	h.config.Label = name
	for _, opt := range c.buffer {
		if opt != nil {
			h.config = opt(h.config)
		}
	}
	m := h.memory.Core()
	h.budget, _ = m.Room.Share().Budget().(*member)
	h.self, h.origin.namespaces, err = shm.Self()
	switch h.origin.card = m.Info.Card; {
	case m.Info.Card != device.SimulatedCard:
	case h.budget != nil:
		h.origin.card = "simulated, of the budget " + h.budget.Name()
	default:
		h.origin.card = fmt.Sprintf("simulated, of memory %d of process %d", m.Serial, h.self.ID)
	}
	return h, err
}

// create makes the segment and the descriptors.
func (h *holder) create(ctx context.Context, path shm.Path, replace bool) (err error) {
	if h.seg, err = path.Draft(ctx, h.layout.Header, h.layout.Size); err != nil {
		return err
	}
	h.origin.store(h.seg)
	// A name in use must not come out as a lack of room for a second copy. Those who open meanwhile wait.
	if err = h.seg.Keep(); err == nil && !replace {
		err = h.seg.Publish(ctx, path, false)
	}
	if err != nil {
		return err
	}
	memory, tables := device.Shared{ReadOnly: h.config.ReadOnly}, device.Shared{}
	var pledge *os.File
	if h.home, pledge, err = h.memory.NewHome(ctx, h.layout.Elem*h.layout.Count, &memory); err == nil {
		h.mapped, err = hostmem.MapShared(&tables, h.layout.seatAt(shm.Seats))
	}
	h.files = slices.DeleteFunc([]*os.File{memory.File, tables.File, pledge}, func(f *os.File) bool { return f == nil })
	return err
}

// open gets the descriptors from another holder, and maps them. It takes seg over.
func (h *holder) open(ctx context.Context, seg *shm.Segment) (err error) {
	h.seg = seg
	if err := h.origin.check(seg); err != nil {
		return err
	}
	if err := h.obtain(ctx); err != nil {
		return err
	}
	switch {
	case len(h.files) <= tablesFile:
		return fmt.Errorf("%w: another process has given %d descriptors for it", ErrFormat, len(h.files))
	case h.budget != nil && (len(h.files) <= pledgeFile || !h.budget.owns(h.files[pledgeFile])):
		// A memory that has been detached meanwhile owns no pledge.
		return cmp.Or(h.memory.Core().Open(), fmt.Errorf("%w: its creator did not count it against the budget %s", ErrMismatch, h.budget.Name()))
	}
	if h.mapped, err = hostmem.MapShared(&device.Shared{File: h.files[tablesFile]}, h.layout.seatAt(shm.Seats)); err != nil {
		return err
	}
	h.home, _, err = h.memory.NewHome(ctx, h.layout.Elem*h.layout.Count, &device.Shared{File: h.files[memoryFile], ReadOnly: h.config.ReadOnly})
	return err
}

// obtain asks each holder in turn. A stopped one must not keep it from the next, and a slow one must
// be heard in the end, so its patience starts small and doubles with each round.
func (h *holder) obtain(ctx context.Context) error {
	patience := 2 * time.Millisecond
	return h.seg.Obtain(ctx, func() (got bool, err error) {
		patience = min(2*patience, time.Second)
		for seat := range h.seg.Members().All() {
			if h.files, err = handover.Ask(ctx, socketName(placeOf(h.seg, seat).token.Load()), patience); !errors.Is(err, handover.ErrNoAnswer) {
				return err == nil, err
			}
		}
		return false, nil
	})
}

func socketName(token uint64) string { return fmt.Sprintf("%016x", token) }

// registerOnDevice follows create or open, whose error it takes. It closes h if anything has failed.
func registerOnDevice[T any](h *holder, err error) (*tracker.Buffer[T], *guard, error) {
	var g *guard
	var handle *engine.Handle
	if err == nil {
		h.unserve, err = handover.Serve(socketName(h.token), h.files)
	}
	if err == nil {
		h.seg.Lingers = func(seat int) bool { return placeOf(h.seg, seat).process().Ending() }
		g, err = newGuard(h.seg, h.layout, h)
	}
	if err == nil {
		h.config.Guard = g
		handle, err = h.tracker.RegisterOnDevice(reflect.TypeFor[T](), h.home, int(h.layout.Count), h.config)
	}
	if err != nil {
		return nil, nil, errors.Join(err, h.close())
	}
	return (*tracker.Buffer[T])(handle), g, nil
}

func (h *holder) tables() shm.Mapping { return h.mapped }

func (*holder) reserve(_, _ int64) error { return nil }

func (h *holder) sit(seat int) {
	p := placeOf(h.seg, seat)
	p.id.Store(h.self.ID)
	p.start.Store(h.self.Start)
	p.token.Store(h.token)
}

// close lets go of the memory before the pledge, so that the budget never has room which the card lacks.
func (h *holder) close() (err error) {
	if h.unserve != nil {
		h.unserve()
	}
	if h.home != nil {
		h.home.End()
	}
	for i, f := range h.files {
		if i == pledgeFile {
			err = errors.Join(err, shm.ClosePledge(f))
		} else {
			err = errors.Join(err, f.Close())
		}
	}
	if h.budget != nil {
		h.budget.pledgeClosed()
	}
	if h.seg != nil {
		err = errors.Join(err, h.seg.Close())
	}
	return errors.Join(err, hostmem.Unmap(h.mapped))
}
