// Package number sorts numeric types by how their bits are read, so that a value is not passed
// to code that would take it for another number.
package number

import "reflect"

// A Class holds the types that can stand for one another if their sizes agree.
type Class uint8

const (
	// Unknown suits every class. It holds structs, and bytes, which may encode anything.
	Unknown Class = iota
	// Integer holds signed and unsigned integers alike. It also holds 16-bit floats, which Go
	// can pass only as integers.
	Integer
	// Float32 holds complex64 too, which is a pair of them.
	Float32
	// Float64 holds complex128 too.
	Float64
)

var classes = [...]Class{
	reflect.Bool: Integer, reflect.Int: Integer, reflect.Uint: Integer, reflect.Uintptr: Integer,
	reflect.Int8: Integer, reflect.Int16: Integer, reflect.Int32: Integer, reflect.Int64: Integer,
	reflect.Uint16: Integer, reflect.Uint32: Integer, reflect.Uint64: Integer,
	reflect.Float32: Float32, reflect.Complex64: Float32,
	reflect.Float64: Float64, reflect.Complex128: Float64,
}

// ClassOf returns the class of a kind of Go value.
func ClassOf(k reflect.Kind) Class {
	if k >= reflect.Kind(len(classes)) {
		return Unknown
	}
	return classes[k]
}

// Suits reports whether numbers of class c may be read as those of another.
func (c Class) Suits(other Class) bool { return c == other || c == Unknown || other == Unknown }

// KindIn returns the kind of t, or of the elements if t is an array.
func KindIn(t reflect.Type) reflect.Kind {
	for t.Kind() == reflect.Array {
		t = t.Elem()
	}
	return t.Kind()
}
