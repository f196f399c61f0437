// Package blas makes native kernels of the matrix products of cuBLAS and CLBlast, which
// it loads at run time, without cgo.
//
// It is no part of the stable API. To use it, copy this folder into your module: outside
// its tests it imports only the stable API, purego and x/sys.
package blas

import (
	"fmt"
	"math"

	"github.com/residency/residency/clmem"
	"github.com/residency/residency/cumem"
	"github.com/residency/residency/device"
)

// A Type is how the inputs of a product are stored. Sums are always kept in float32.
type Type uint8

// CLBlast has only the first two.
const (
	Float32 Type = iota
	TF32         // float32, which cuBLAS may round to 10 bits of fraction
	Float16
	BFloat16
)

// Size returns the bytes of an element.
func (t Type) Size() int {
	if t <= TF32 {
		return 4
	}
	return 2
}

// A Product is C = A×B for row-major matrices: C is M×N, A is M×K and B is K×N.
type Product struct {
	M, N, K int
	Type    Type

	Float32C   bool // C has float32 elements, whatever Type is
	TransposeB bool // B is stored as its N×K transpose, as a layer's weights are
	Add        bool // add to C; otherwise C is not read

	// The elements from one stored row to the next, or zero if the rows have no gap.
	PitchC, PitchA, PitchB int
}

// The arguments of a kernel that are its matrices.
const (
	argC = iota
	argA
	argB
)

// A layout is how a matrix is stored, in elements.
type layout struct {
	rows, cols, pitch int
	elem              Type
}

// span returns the elements from the first to the last.
func (l layout) span() int64 { return int64(l.rows-1)*int64(l.pitch) + int64(l.cols) }

// layouts returns those of C, A and B, having checked that they fit arguments of the given
// sizes. A library would read or write past them instead.
func (p Product) layouts(args int, size func(arg int) int64) (all [3]layout, err error) {
	all = [3]layout{argC: {p.M, p.N, p.PitchC, p.Type}, argA: {p.M, p.K, p.PitchA, p.Type}, argB: {p.K, p.N, p.PitchB, p.Type}}
	if p.Float32C {
		all[argC].elem = Float32
	}
	if p.TransposeB {
		all[argB].rows, all[argB].cols = p.N, p.K
	}
	if args < len(all) || p.Type > BFloat16 {
		return all, fmt.Errorf("%w: a product of type %d with %d arguments", device.ErrInvalid, p.Type, args)
	}
	for i := range all {
		l := &all[i]
		if l.pitch == 0 {
			l.pitch = l.cols
		}
		if min(l.rows, l.cols) < 1 || l.pitch < l.cols || max(l.rows, l.pitch) > math.MaxInt32 || l.span() > size(i)/int64(l.elem.Size()) {
			return all, fmt.Errorf("%w: argument %d, of %d bytes, is no matrix of %d×%d with a pitch of %d",
				device.ErrInvalid, i, size(i), l.rows, l.cols, l.pitch)
		}
	}
	return all, nil
}

// beta returns the factor of C's old value.
func (p Product) beta() float32 {
	if p.Add {
		return 1
	}
	return 0
}

// A Library multiplies matrices on one kind of device.
type Library struct {
	Name string

	// Gemm returns a native kernel whose first three arguments are C, A and B. For each
	// launch, describe makes a Product of the others.
	Gemm func(describe func(*device.Call) Product) device.Native
}

// Find loads the library for a device's Info.NativeAPI. If none is installed, the error
// wraps device.ErrNoDriver.
func Find(api string) (Library, error) {
	switch api {
	case cumem.Func(nil).API():
		lib, err := loadCuBLAS()
		if err != nil {
			return Library{}, err
		}
		return Library{"cuBLAS", lib.gemm}, nil
	case clmem.Func(nil).API():
		lib, err := loadCLBlast()
		if err != nil {
			return Library{}, err
		}
		return Library{"CLBlast", lib.gemm}, nil
	}
	return Library{}, fmt.Errorf("%w: there is no BLAS for the API %q", device.ErrNoDriver, api)
}
