//go:build !linux && !darwin && !windows

package disk

import (
	"errors"

	"github.com/residency/residency/region"
)

func punchHole(uintptr, region.Range) error { return errors.ErrUnsupported }
