//go:build cgo && unix

package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"

	"github.com/residency/residency/capi/internal/sequence"
	"github.com/residency/residency/tracker"
)

// A session is an rsd_tracker: a tracker, and what was opened for it.
type session struct {
	tracker *tracker.Tracker

	mu        sync.Mutex
	closed    bool
	sequences []*sequence.Sequence
	closers   []io.Closer // devices, files and sequences, which have to outlast the tracker
}

func (*session) cName() string { return "rsd_tracker" }

// own makes s close c after its tracker. If s has ended meanwhile, it closes c now.
func (s *session) own(c io.Closer) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return errors.Join(fmt.Errorf("the tracker has ended: %w", tracker.ErrClosed), c.Close())
	}
	s.closers = append(s.closers, c)
	if q, ok := c.(*sequence.Sequence); ok {
		s.sequences = append(s.sequences, q)
	}
	return nil
}

// closeEarly closes c, unless s has done so.
func (s *session) closeEarly(c io.Closer) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	i := slices.Index(s.closers, c)
	if i < 0 {
		return nil
	}
	s.closers = slices.Delete(s.closers, i, i+1)
	return c.Close()
}

func (s *session) close(ctx context.Context) (err error) {
	s.mu.Lock()
	sequences := s.sequences
	s.mu.Unlock()
	for _, q := range sequences {
		err = errors.Join(err, q.End())
	}
	// ErrLost reports bytes that could not be saved. The tracker has ended all the same.
	closing := s.tracker.Close(ctx)
	if err = errors.Join(err, closing); closing != nil && !errors.Is(closing, tracker.ErrLost) {
		return err
	}
	handles.removeAllOf(s)

	s.mu.Lock()
	defer s.mu.Unlock()
	for _, c := range slices.Backward(s.closers) {
		err = errors.Join(err, c.Close())
	}
	s.closed, s.closers = true, nil
	return err
}
