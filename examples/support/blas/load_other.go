//go:build !((linux || darwin || windows) && (amd64 || arm64))

package blas

import (
	"errors"
	"fmt"
	"runtime"
)

func open(string) (uintptr, error) {
	return 0, fmt.Errorf("libraries cannot be loaded on %s/%s", runtime.GOOS, runtime.GOARCH)
}

func register(any, uintptr, string) error { return errors.ErrUnsupported }
