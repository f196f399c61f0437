//go:build (linux || darwin || windows) && (amd64 || arm64)

package dl

import "github.com/ebitengine/purego"

func call(addr uintptr, args []uintptr) uintptr {
	result, _, _ := purego.SyscallN(addr, args...)
	return result
}

// Callback returns a C function that calls fn from any thread. A process can
// make only so many, and they are never freed.
func Callback(fn func(a, b, c uintptr) uintptr) uintptr { return purego.NewCallback(fn) }
