package backend

import (
	"errors"
	"strings"
	"testing"

	"github.com/residency/residency/device"
	"github.com/residency/residency/examples/support/backend/backendtest"
)

func TestOpen(t *testing.T) {
	for name := range strings.SplitSeq(Names, "|") {
		t.Run(name, func(t *testing.T) {
			devs, err := Open(name, 3)
			backendtest.OK(t, name, err)
			if len(devs) != 3 {
				t.Fatalf("got %d devices", len(devs))
			}
			if err := Close(devs); err != nil {
				t.Error(err)
			}
		})
	}
}

func TestOpenRefuses(t *testing.T) {
	if _, err := Open("vulkan", 1); !errors.Is(err, ErrUnknown) {
		t.Errorf("unknown name: %v", err)
	}
	if _, err := Open("sim", 0); !errors.Is(err, device.ErrInvalid) {
		t.Errorf("no devices: %v", err)
	}
}

func TestSize(t *testing.T) {
	for text, want := range map[string]string{
		"1": "1B", "4096": "4KiB", "64MiB": "64MiB", "64m": "64MiB", "1.5 GiB": "1.5GiB", "1kb": "1000B",
	} {
		var s Size
		if err := s.Set(text); err != nil || s.String() != want {
			t.Errorf("%q gives %v, %v; want %s", text, s, err, want)
		}
	}
	for _, text := range []string{"", "0", "0.5", "-1", "MiB", "1XiB", "NaN", "1e3", "9999999999TiB"} {
		if err := new(Size).Set(text); !errors.Is(err, ErrSize) {
			t.Errorf("%q gives %v", text, err)
		}
	}
}
