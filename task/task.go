package task

import (
	"math"
	"reflect"
	"unsafe"

	"github.com/residency/residency/device"
	"github.com/residency/residency/internal/check"
	"github.com/residency/residency/internal/engine"
	"github.com/residency/residency/internal/number"
	"github.com/residency/residency/tracker"
)

// A Task is one launch of a kernel. Submit copies it, so it and its Args may be
// changed and submitted again.
//
// A task with no Kernel, no Host and no grid launches nothing. It brings its Data to the
// memory that it is placed on; with no Args either, it only joins After.
type Task struct {
	Kernel Kernel
	Global [3]int // work items; trailing zeros are unused dimensions
	Local  [3]int // items in a group, dividing Global; all zero lets the backend choose
	Offset [3]int // the first item's index
	Args   []Arg

	// After names tasks of the same runtime that must succeed first.
	After []*Handle

	// On and Kinds, unless they are empty, limit the task to those memories and
	// to those kinds of device. A task with no kernel may name the host.
	On    []*tracker.Memory
	Kinds []device.Kind

	// Host, in place of a Kernel, is called on the host. It gets its Args as a kernel
	// in Go does, and needs no grid. An error or a panic fails the task. It must not
	// wait for other tasks, nor in Submit for the Limit.
	Host func(*device.Call) error

	// Priority orders the tasks that are ready: the highest goes first, and among
	// equals the oldest. The tasks that this one follows inherit it.
	Priority int
}

// An Arg is one argument of a kernel. The zero Arg is invalid.
type Arg struct {
	kind      argKind
	last      bool
	builtIn   kind  // marks the first argument of a task from Copy, Fill or Discard
	number    uint8 // of a value: the reflect.Kind for device.Arg.Type
	dim       int32 // of a Stride; for Slots, the index of its Data
	access    tracker.Access
	host      []byte // a plain slice, a value, or the name of a bad type
	n         int64  // the size of local memory or of a private buffer, or an argument's index
	reduction *reduction
}

type argKind uint8

const (
	dataArg argKind = iota + 1
	inArg
	outArg
	inOutArg
	scratchArg
	slotsArg
	reduceArg
	valueArg
	localArg
	strideArg
	originArg
	emptyArg   // a plain slice or scratch of no bytes
	badTypeArg // Submit refuses it
)

// private reports whether the kernel gets a buffer that lasts for its task only.
func (k argKind) private() bool { return k >= inArg && k <= reduceArg }

// copiedBack reports whether that buffer is brought to the host after the kernel.
func (k argKind) copiedBack() bool { return k == outArg || k == inOutArg || k == reduceArg }

func (a *Arg) ofRows() bool {
	_, is := engine.Access(a.access).Indexes()
	return is
}

func (a *Arg) traits() traits {
	switch {
	case a.last:
		return lastArg
	case a.kind == strideArg || a.kind == originArg || a.ofRows():
		return layoutArg
	case a.kind.copiedBack():
		return privateArg | copiedBackArg
	case a.kind.private():
		return privateArg
	}
	return 0
}

// Data passes a pointer to the bytes of an access, which stay on the device for
// later tasks. Leave the access's On, Try and Async unset.
func Data(a tracker.Access) Arg { return Arg{kind: dataArg, access: a} }

// Last is Data for the last use of a buffer. The task follows every earlier one
// that uses the buffer, and once it has succeeded the buffer leaves all devices as
// by tracker.Memory.Evict: written back, unless it is tracker.Purgeable. If the
// write-back fails the bytes stay on their device, which fails only a task with no
// kernel. Such a task brings nothing of the buffer to a device, and needs no room.
func Last(a tracker.Access) Arg { return Arg{kind: dataArg, access: a, last: true} }

// In passes a copy of xs that lasts for this task only. The slice must not be part
// of a buffer, nor change before the task ends, except through other tasks: those
// whose slices overlap are ordered as for Data. Its copy has the label "task slice".
// An empty slice is a null pointer.
func In[T device.Number](xs []T) Arg { return plain(inArg, xs) }

// Out is like In, but the kernel gets zeros, and what it leaves is copied to xs
// if the task succeeds.
func Out[T device.Number](xs []T) Arg { return plain(outArg, xs) }

// InOut is like In, and also copies back like Out.
func InOut[T device.Number](xs []T) Arg { return plain(inOutArg, xs) }

// SliceOf is In, Out or InOut for elements of any type that ValueOf takes:
//
//	task.SliceOf(task.InOut, particles)
func SliceOf[T any](pass func([]byte) Arg, xs []T) Arg {
	switch typ := reflect.TypeFor[T](); {
	case !passable(typ):
		return Arg{kind: badTypeArg, host: []byte(typ.String())}
	case pass == nil:
		return Arg{}
	}
	return pass(bytesOf(xs))
}

func plain[T device.Number](kind argKind, xs []T) Arg {
	if len(xs) == 0 {
		return Arg{kind: emptyArg}
	}
	return Arg{kind: kind, host: bytesOf(xs)}
}

func bytesOf[T any](xs []T) []byte {
	var zero T
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(xs))), len(xs)*int(unsafe.Sizeof(zero)))
}

// Value passes v by value. Where the device can tell the parameter's type, Submit gives ErrInvalid
// for a value of another size, and for an integer in place of a float or the reverse.
func Value[T device.Number](v T) Arg { return ValueOf(v) }

// ValueOf is Value for any type that has a size and no pointers, such as a struct
// or an array, laid out as Go has it. For other types Submit gives tracker.ErrType.
// An array is checked as its elements are; of a struct or an array of bytes, only the size is.
// A kernel in Go reads it as device.Slice[T](c, i)[0].
func ValueOf[T any](v T) Arg {
	typ := reflect.TypeFor[T]()
	if !passable(typ) {
		return Arg{kind: badTypeArg, host: []byte(typ.String())}
	}
	return Arg{kind: valueArg, number: uint8(number.KindIn(typ)), host: bytesOf([]T{v})}
}

// given describes a as its kernel will get it.
func (a *Arg) given() check.Given {
	switch a.kind {
	case valueArg:
		return check.Given{Kind: check.Value, Size: len(a.host), Type: reflect.Kind(a.number)}
	case strideArg, originArg:
		return check.Given{Kind: check.Value, Size: 8, Type: reflect.Int64}
	case localArg:
		return check.Given{Kind: check.Local}
	}
	return check.Given{Kind: check.Memory}
}

func passable(t reflect.Type) bool { return t.Size() > 0 && !check.HasPointers(t) }

// Local passes local memory, which the work items of one group share.
func Local(bytes int64) Arg { return Arg{kind: localArg, n: bytes} }

// Scratch passes a pointer to memory that lasts for this task only. It counts against
// the budget, under the label "task scratch", and orders nothing. Its contents are
// undefined. With no bytes it is a null pointer.
func Scratch(bytes int64) Arg {
	if bytes == 0 {
		return Arg{kind: emptyArg}
	}
	return Arg{kind: scratchArg, n: bytes}
}

// Stride passes, as an int64, the bytes from one element to the next along a
// dimension of the Data at index arg. For a packed view that is known only once
// the task has its leases. A dimension that the view lacks fails the task, unless
// the view is empty: then every stride is zero. For a Host function, Submit refuses it.
func Stride(arg, dim int) Arg {
	return Arg{kind: strideArg, n: int64(arg), dim: int32(min(max(dim, -1), math.MaxInt32))}
}

// Slots passes a pointer to an int32 for each index of the Data at index arg, which is of tracker.Rows. That
// row starts so many times Stride(arg, 0) bytes past the pointer of the Data. The array counts against the
// budget, under the label "task slots". With no index it is a null pointer.
func Slots(arg int) Arg { return Arg{kind: slotsArg, dim: int32(min(max(arg, -1), math.MaxInt32))} }

// Origin passes, as an int64, the bytes from the pointer of the Data at index arg
// to its first element. That is zero unless the access is Unaligned or has a
// negative stride.
func Origin(arg int) Arg { return Arg{kind: originArg, n: int64(arg)} }
