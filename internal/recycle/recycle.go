// Package recycle helps to use memory again.
package recycle

// Emptied returns s with no elements, for reuse. It zeroes them, so that s keeps nothing alive.
func Emptied[T any](s []T) []T {
	clear(s)
	return s[:0]
}
