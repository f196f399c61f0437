//go:build !linux

package handover

import (
	"context"
	"errors"
	"os"
	"time"
)

// Serve needs Linux.
func Serve(string, []*os.File) (stop func(), _ error) { return nil, errors.ErrUnsupported }

// Ask needs Linux.
func Ask(context.Context, string, time.Duration) ([]*os.File, error) {
	return nil, errors.ErrUnsupported
}
