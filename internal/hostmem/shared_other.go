//go:build !linux

package hostmem

import (
	"errors"

	"github.com/residency/residency/device"
)

// CanShare reports whether MapShared works on this system.
const CanShare = false

// MapShared needs Linux.
func MapShared(*device.Shared, int64) ([]byte, error) { return nil, errors.ErrUnsupported }
