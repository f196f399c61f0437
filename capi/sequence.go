//go:build cgo && unix

package main

// #include "residency.h"
import "C"

import (
	"context"
	"errors"
	"unsafe"

	"github.com/residency/residency/capi/internal/place"
	"github.com/residency/residency/capi/internal/sequence"
)

// A stepper is an rsd_sequence.
type stepper struct{ *sequence.Sequence }

func (*stepper) cName() string { return "rsd_sequence" }

func weightOf(w *C.rsd_weight) (sequence.Weight, error) {
	weight := sequence.Weight{
		Label: C.GoString(w.label), Path: C.GoString(w.path), Offset: int64(w.offset), Size: int(w.size), Piece: int(w.piece),
		Compress: w.flags&C.RSD_COMPRESS != 0, Chosen: w.flags&C.RSD_CHOSEN != 0,
	}
	var err error
	if w.data != nil || w.path == nil {
		weight.Data, err = array((*byte)(w.data), int64(w.size), "the data of weight "+weight.Label)
	}
	return weight, errors.Join(err, checkFlags(w.flags, C.RSD_COMPRESS|C.RSD_CHOSEN))
}

//export goSequenceOpen
func goSequenceOpen(h C.rsd_memory, first *C.rsd_weight, count, ahead C.int, cancel C.rsd_cancel, out *C.rsd_sequence) C.int {
	return create(out, func() (*session, any, error) {
		ctx, m, err := findWaiting[*memory](uint64(h), uint64(cancel))
		given, badWeights := array(first, int64(count), "weights")
		if err = errors.Join(err, badWeights); err != nil {
			return nil, nil, err
		}
		weights := make([]sequence.Weight, count)
		for i := range weights {
			if weights[i], err = weightOf(&given[i]); err != nil {
				return nil, nil, err
			}
		}
		s := sequence.New(m.session.tracker, m.Place, int(ahead))
		if err := errors.Join(s.Load(ctx, weights), m.session.own(s)); err != nil {
			return nil, nil, err
		}
		for i := range given {
			if given[i].copied = 0; s.Coded(i) {
				given[i].copied = 1
			}
		}
		return m.session, &stepper{s}, nil
	})
}

// withUses passes C's uses as they lie, since sequence.Use has the layout of rsd_use.
func withUses(h C.rsd_sequence, first *C.rsd_use, count C.int, f func(context.Context, *stepper, []sequence.Use) error) C.int {
	return with(h, 0, func(ctx context.Context, s *stepper) error {
		uses, err := array((*sequence.Use)(unsafe.Pointer(first)), int64(count), "uses")
		if err != nil {
			return err
		}
		return f(ctx, s, uses)
	})
}

//export goStepBegin
func goStepBegin(h C.rsd_sequence, first *C.rsd_use, count C.int, stream C.uintptr_t) C.int {
	return withUses(h, first, count, func(ctx context.Context, s *stepper, uses []sequence.Use) error {
		return s.Begin(ctx, place.Stream(stream), uses)
	})
}

//export goStepEnd
func goStepEnd(h C.rsd_sequence) C.int {
	return with(h, 0, func(_ context.Context, s *stepper) error { return s.End() })
}

//export goStepExpect
func goStepExpect(h C.rsd_sequence, first *C.rsd_use, count C.int) C.int {
	return withUses(h, first, count, func(ctx context.Context, s *stepper, uses []sequence.Use) error { return s.Expect(ctx, uses) })
}
