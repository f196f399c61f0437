package clmem

import (
	"testing"

	"github.com/residency/residency/device"
)

func TestOnlyOldPoCLKeepsGridsApart(t *testing.T) {
	for _, c := range []struct {
		platform, version string
		kind              device.Kind
		want              bool
	}{
		{poclPlatform, "3.1+debian", device.CPU, true},
		{poclPlatform, "5.0", device.CPU, true},
		{poclPlatform, "unknown", device.CPU, true},
		{poclPlatform, "6.0", device.CPU, false},
		{poclPlatform, "10.1-pre", device.CPU, false},
		{poclPlatform, "3.1", device.GPU, false},
		{"rusticl", "3.1", device.CPU, false},
		{"NVIDIA CUDA", "580.1", device.GPU, false},
	} {
		traits := traitsOf(c.platform, c.version, c.kind)
		if got := traits.lane("k") != nil; got != c.want {
			t.Errorf("%+v: has a lane: %v", c, got)
		}
	}
}
