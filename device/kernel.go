package device

import (
	"fmt"
	"reflect"
	"unsafe"

	"github.com/residency/residency/internal/number"
	"github.com/residency/residency/region"
)

// Source is one program, in as many forms as its author has.
type Source struct {
	OpenCL       string // OpenCL C
	OpenCLBinary []byte // from the same driver and device; preferred to OpenCL, unless it is damaged or foreign
	CUDA         string // CUDA C with extern "C" kernels; needs NVRTC
	PTX          string // preferred to CUDA
	Go           map[string]Func

	// Native has, by the name of a kernel, a function for each API. A device prefers its
	// own to that kernel's other forms.
	Native map[string][]Native

	OpenCLOptions string
	CUDAOptions   []string
}

// Language is a set of the forms in a Source.
type Language uint8

// One bit for each form of a Source.
const (
	OpenCL Language = 1 << iota // source or binary
	CUDA
	PTX
	Go
)

// Languages returns the forms that s has, apart from native ones.
func (s Source) Languages() Language {
	var l Language
	if s.OpenCL != "" || len(s.OpenCLBinary) > 0 {
		l |= OpenCL
	}
	if s.CUDA != "" {
		l |= CUDA
	}
	if s.PTX != "" {
		l |= PTX
	}
	if len(s.Go) > 0 {
		l |= Go
	}
	return l
}

// A Program is a Source built for one device.
type Program interface {
	// Kernel finds a kernel by name, or returns ErrNoKernel.
	Kernel(name string) (Kernel, error)

	// Close releases the program and its kernels. Launches already submitted
	// still run. A second call does nothing.
	Close() error
}

// A Kernel can be launched on any queue of its device, from many goroutines.
type Kernel interface {
	Info() KernelInfo
}

// KernelInfo describes a kernel.
type KernelInfo struct {
	Name string
	Args int // how many arguments it takes, or -1 if the backend cannot tell

	// Native means that it is a Native, whose launches need no grid.
	Native bool
}

// A Launch runs a kernel once for each point of a grid of work items. A [Native] is
// called once, and gets the grid unchecked.
type Launch struct {
	Kernel Kernel
	Global [3]int // work items; trailing zeros are unused dimensions
	Local  [3]int // items in a group, dividing Global; all zero lets the backend choose
	Offset [3]int // the first item's index
	Args   []Arg
	After  []Event
}

// An Arg is a kernel argument: device memory, a value or local memory. The zero
// Arg is a null pointer.
type Arg struct {
	// The kernel gets Size bytes of Mem, from Offset, which is a multiple of
	// Info.Align.
	Mem          Mem
	Offset, Size int64
	// ReadOnly promises that the kernel does not write to them.
	ReadOnly bool
	// Used, unless it is empty, promises that the kernel touches only these of
	// them, counted from Offset.
	Used region.Shape

	// Value is passed by value.
	Value []byte
	// Type is the kind of the number in Value, or of each if it holds an array. With it, a
	// launch is refused where the kernel would read an integer as a float, or the reverse.
	// If it is not a number, or is Uint8, Value is raw bytes, and only its size is checked.
	Type reflect.Kind

	// Local is the size of scratch memory shared by one group.
	Local int64
}

// Number is a type that every backend can pass by value.
type Number interface {
	~int8 | ~int16 | ~int32 | ~int64 | ~uint8 | ~uint16 | ~uint32 | ~uint64 |
		~float32 | ~float64 | ~complex64 | ~complex128
}

// Value returns an argument that passes v.
func Value[T Number](v T) Arg {
	return Arg{Value: unsafe.Slice((*byte)(unsafe.Pointer(&v)), unsafe.Sizeof(v)), Type: reflect.TypeFor[T]().Kind()}
}

// A Func is a kernel written in Go. It is called once for a launch, and loops
// over the grid itself. An error or a panic fails the launch's event.
type Func func(*Call) error

// A Call is what a Func gets. Unused dimensions have size one. A [Native] gets one too,
// in which only the arguments that are values have bytes.
type Call struct {
	Global, Local, Offset [3]int
	Args                  [][]byte // valid until the Func returns

	// Types has the Arg.Type of each argument, for Scalar to check. It may be nil.
	Types []reflect.Kind
}

// Slice returns argument i of c as a slice of T, which must be free of pointers.
func Slice[T any](c *Call, i int) []T {
	var zero T
	size := int(unsafe.Sizeof(zero))
	if size == 0 || len(c.Args[i]) < size {
		return nil
	}
	return unsafe.Slice((*T)(unsafe.Pointer(&c.Args[i][0])), len(c.Args[i])/size)
}

// Scalar returns argument i of c, which was made by Value[T]. It panics, and so fails the
// launch with ErrInvalid, if the argument has another size, or is another sort of number, such
// as an integer for a float. Signed and unsigned integers stand for each other.
func Scalar[T Number](c *Call, i int) T {
	var v T
	c.checkScalar(i, reflect.TypeFor[T]().Kind(), int(unsafe.Sizeof(v)))
	copy(unsafe.Slice((*byte)(unsafe.Pointer(&v)), unsafe.Sizeof(v)), c.Args[i])
	return v
}

func (c *Call) checkScalar(i int, kind reflect.Kind, size int) {
	if len(c.Args[i]) != size {
		panic(fmt.Errorf("device: argument %d has %d bytes, but is read as a scalar of %d (%v): %w", i, len(c.Args[i]), size, kind, ErrInvalid))
	}
	if i < len(c.Types) && c.Types[i] != kind && !number.ClassOf(c.Types[i]).Suits(number.ClassOf(kind)) {
		panic(fmt.Errorf("device: argument %d is %v, but is read as %v: %w", i, c.Types[i], kind, ErrInvalid))
	}
}
