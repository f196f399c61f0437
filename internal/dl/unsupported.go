//go:build !((linux || darwin || windows) && (amd64 || arm64))

package dl

import (
	"fmt"
	"runtime"
)

func open(string) (uintptr, error) {
	return 0, fmt.Errorf("drivers cannot be loaded on %s/%s", runtime.GOOS, runtime.GOARCH)
}

func lookup(uintptr, string) uintptr { return 0 }

func call(uintptr, []uintptr) uintptr { return 0 }

// Callback returns null, as there is no library to call it.
func Callback(func(a, b, c uintptr) uintptr) uintptr { return 0 }
