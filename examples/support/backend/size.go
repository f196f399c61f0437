package backend

import (
	"errors"
	"fmt"
	"math"
	"regexp"
	"strconv"
	"strings"
)

// ErrSize is text that Size cannot parse.
var ErrSize = errors.New("want a positive size such as 4096, 512KiB or 1.5GiB")

// A Size is a number of bytes. A pointer to one is a flag.Value.
type Size int64

var (
	sizeSyntax = regexp.MustCompile(`^(\d+(?:\.\d+)?) ?([a-z]*)$`)
	sizeUnits  = map[string]float64{
		"": 1, "b": 1,
		"kib": 1 << 10, "mib": 1 << 20, "gib": 1 << 30, "tib": 1 << 40,
		"k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40,
		"kb": 1e3, "mb": 1e6, "gb": 1e9, "tb": 1e12,
	}
)

// Set parses a number with an optional unit, in either case. KiB and K are 1024
// bytes and KB is 1000, and so on up to TiB.
func (s *Size) Set(text string) error {
	m := sizeSyntax.FindStringSubmatch(strings.ToLower(text))
	if m == nil {
		return ErrSize
	}
	n, err := strconv.ParseFloat(m[1], 64)
	n *= sizeUnits[m[2]]
	if err != nil || n < 1 || n >= math.MaxInt64 {
		return ErrSize
	}
	*s = Size(n)
	return nil
}

// String rounds s to a tenth of the largest binary unit in it, as in "1.5MiB".
func (s Size) String() string {
	n, unit := float64(s), "B"
	for _, next := range []string{"KiB", "MiB", "GiB", "TiB"} {
		if n < 1024 {
			break
		}
		n, unit = n/1024, next
	}
	return strings.TrimSuffix(fmt.Sprintf("%.1f", n), ".0") + unit
}
