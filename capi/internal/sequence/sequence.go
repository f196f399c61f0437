// Package sequence leases read-only weights to one step of a computation at a time, and prefetches
// for the steps that usually follow. A step costs its caller two calls, whatever has to be done.
package sequence

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"

	"github.com/residency/residency/capi/internal/place"
	"github.com/residency/residency/compress"
	"github.com/residency/residency/device"
	"github.com/residency/residency/tracker"
)

// The window is the most bytes that are prefetched, and is one part in windowShare of the room. Prefetched
// bytes take the place of bytes that could have stayed.
const windowShare = 4

// maxPredictions is the most uses that are predicted at a time. Other prefetches cannot evict their weights, even
// if the uses never come. With no bound, predictions would go round a cycle of small weights until they filled the window.
// In simulated time, a larger bound makes a transformer no faster.
const maxPredictions = 32

// A Use is some bytes of a weight. It has the layout of rsd_use.
type Use struct {
	Weight       int64
	Offset, Size int64
	Address      uint64 // set by Begin
}

// A Sequence is safe for concurrent use, once Load has returned.
type Sequence struct {
	// Immutable after Load.
	tracker *tracker.Tracker
	place   *place.Place
	decoder *compress.Decoder
	fetcher *fetcher
	files   map[string]*os.File
	weights []stored
	ahead   int   // the most predictions that need a copy
	window  int64 // the most bytes of all predictions

	mu sync.Mutex
	// Guarded by mu.
	order   *order
	step    *place.Set              // nil between steps
	scratch []*tracker.Buffer[byte] // for each coded use of a step
}

// New returns a sequence with no weights, which copies for up to ahead uses before they begin. Close has to follow.
func New(t *tracker.Tracker, p *place.Place, ahead int) *Sequence {
	return &Sequence{tracker: t, place: p, decoder: compress.NewDecoder(t), fetcher: newFetcher(p.Memory), files: map[string]*os.File{}, ahead: ahead}
}

// Begin ends any step under way, and leases the uses for work on stream.
func (s *Sequence) Begin(ctx context.Context, stream place.Stream, uses []Use) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := errors.Join(s.check(uses), s.endLocked()); err != nil {
		return err
	}
	err := s.beginLocked(ctx, stream, uses)
	if err != nil && errors.Is(err, tracker.ErrOutOfMemory) && len(s.scratch) > 0 {
		// Scratch that earlier steps needed may be all that is in the way.
		for slot := range s.scratch {
			if err := s.dropScratchLocked(ctx, slot); err != nil {
				return err
			}
		}
		return s.beginLocked(ctx, stream, uses)
	}
	return err
}

func (s *Sequence) beginLocked(ctx context.Context, stream place.Stream, uses []Use) error {
	parts := make([]place.Part, len(uses))
	var decoded []device.Event
	slot := 0
	for i, u := range uses {
		w := &s.weights[u.Weight]
		if w.coded == nil {
			parts[i] = place.Part{Access: w.plain.Read(int(u.Offset), int(u.Offset+u.Size)), Buffer: w.plain}
			continue
		}
		scratch, err := s.scratchLocked(ctx, slot, int(u.Size))
		if err != nil {
			return err
		}
		plain, events, err := s.decoder.Decode(ctx, s.place.Memory, nil, w.rows(u), scratch)
		if err != nil {
			return err
		}
		parts[i], decoded, slot = place.Part{Access: plain, Buffer: scratch}, append(decoded, events...), slot+1
	}
	step, err := s.place.Acquire(ctx, stream, parts, decoded)
	if err != nil {
		return err
	}
	s.step = step
	for i := range uses {
		uses[i].Address = step.Addresses[i]
		s.followLocked(uses[i])
	}
	return nil
}

func (s *Sequence) check(uses []Use) error {
	for _, u := range uses {
		if u.Weight < 0 || u.Weight >= int64(len(s.weights)) {
			return fmt.Errorf("weight %d among %d: %w", u.Weight, len(s.weights), tracker.ErrRange)
		}
		w := &s.weights[u.Weight]
		if u.Offset < 0 || u.Size < 0 || u.Size > w.size-u.Offset || w.coded != nil && (u.Offset|u.Size)%elementBytes != 0 {
			return fmt.Errorf("%d B at %d are not elements of %q, which has %d B: %w", u.Size, u.Offset, w.label, w.size, tracker.ErrRange)
		}
	}
	return nil
}

// followLocked learns from a use, and prefetches for those that follow. A piece of a
// weight is taken to be chosen by the data, as an expert is.
func (s *Sequence) followLocked(u Use) {
	if w := &s.weights[u.Weight]; w.chosen || u.Size != w.size {
		return
	}
	s.order.observe(int(u.Weight))
	s.fetcher.uses.Add(1)
	s.prefetchLocked()
}

// prefetchLocked predicts uses until s.ahead of them need a copy. If those that need none counted, the
// link would idle whenever most weights were in place. A weight that is in place is prefetched all the
// same, which keeps other prefetches from evicting it.
func (s *Sequence) prefetchLocked() {
	// An acquire or a lower budget can evict weights that were in place when they were predicted. Each
	// would be copied only at its use, unless they were predicted again.
	if next := s.order.expected; len(next) > 0 && !next[0].missing && s.lacks(next[0].weight) {
		s.order.forget()
	}
	bytes, copies := int64(0), 0
	count := func(p prediction) {
		if bytes += s.weights[p.weight].size; p.missing {
			copies++
		}
	}
	for _, p := range s.order.expected {
		count(p)
	}
	for copies < s.ahead && len(s.order.expected) < maxPredictions {
		i, known := s.order.next()
		if !known || bytes+s.weights[i].size > s.window && len(s.order.expected) > 0 {
			return
		}
		p := prediction{i, s.lacks(i)}
		count(p)
		s.order.expect(p)
		s.fetcher.order(s.weights[i].whole, len(s.order.expected))
	}
}

// lacks reports whether a use of all of weight i would need a copy. After an error, the step meets it again.
func (s *Sequence) lacks(i int) bool {
	d, err := s.place.Memory.Describe(s.weights[i].whole)
	return err != nil || d.Resident < d.Bytes.Size()
}

// Expect prefetches for the first of the uses, as many as fit the window.
func (s *Sequence) Expect(ctx context.Context, uses []Use) error {
	if err := s.check(uses); err != nil {
		return err
	}
	bytes := int64(0)
	for _, u := range uses {
		if bytes += u.Size; bytes > s.window {
			break
		}
		if a, err := s.weights[u.Weight].access(u); err == nil {
			_ = s.place.Memory.Prefetch(ctx, a) // the step that needs the bytes meets a failure again
		}
	}
	return nil
}

// End ends the step under way, if there is one, after the work that its stream has by now.
func (s *Sequence) End() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.endLocked()
}

func (s *Sequence) endLocked() error {
	step := s.step
	if step == nil {
		return nil
	}
	s.step = nil
	return step.Release()
}

// scratchLocked returns room for size decoded bytes. On a device it is held, or it could be evicted
// between its decoding and its use.
func (s *Sequence) scratchLocked(ctx context.Context, slot, size int) (*tracker.Buffer[byte], error) {
	if slot == len(s.scratch) {
		s.scratch = append(s.scratch, nil)
	}
	if old := s.scratch[slot]; old.Len() >= size {
		return old, nil
	}
	if err := s.dropScratchLocked(ctx, slot); err != nil {
		return nil, err
	}
	scratch, err := tracker.Allocate[byte](s.tracker, size, tracker.Label("decoded weights"), tracker.Purgeable())
	if err != nil {
		return nil, err
	}
	if m := s.place.Memory; m.Device() != nil {
		if _, err := m.Hold(ctx, scratch.Write(0, size)); err != nil {
			return nil, errors.Join(err, scratch.Unregister(ctx))
		}
	}
	s.scratch[slot] = scratch
	return scratch, nil
}

func (s *Sequence) dropScratchLocked(ctx context.Context, slot int) error {
	old := s.scratch[slot]
	if old == nil {
		return nil
	}
	if err := errors.Join(old.Discard(ctx, 0, old.Len()), old.Unregister(ctx)); err != nil {
		return err
	}
	s.scratch[slot] = nil
	return nil
}

// Close frees what the tracker does not. Call it after closing that, and before closing the device.
func (s *Sequence) Close() error {
	s.fetcher.close()
	err := s.decoder.Close(context.Background())
	for _, f := range s.files {
		err = errors.Join(err, f.Close())
	}
	return err
}
