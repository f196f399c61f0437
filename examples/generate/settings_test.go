package main

import (
	"bufio"
	"encoding/binary"
	"encoding/json"
	"errors"
	"hash/crc32"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/residency/residency/examples/support/testdev"
)

// A folder has the settings of each of a model's JSON files.
type folder map[string]map[string]json.RawMessage

// write saves f in a new directory, with the settings in changes in place of its own.
func (f folder) write(t *testing.T, changes folder) (dir string) {
	t.Helper()
	dir, all := t.TempDir(), folder{}
	for _, from := range []folder{f, changes} {
		for name, settings := range from {
			if all[name] == nil {
				all[name] = map[string]json.RawMessage{}
			}
			maps.Copy(all[name], settings)
		}
	}
	for name, settings := range all {
		testdev.OK(t, writeJSON(filepath.Join(dir, name), settings))
	}
	return dir
}

// testdata/make.py wrote both sets of cases, with the transformers library.
type (
	modelCases struct {
		Base   folder
		Prompt []int
		Cases  []struct {
			Name, Without string // a tensor to leave out
			Changes       folder
			Tokens        []int
		}
	}
	tokenizerCases struct {
		Texts []string
		Bases map[string]folder
		Cases []struct {
			Name, Base string
			Changes    folder
			Results    []struct { // for each text
				Tokens []int
				Text   string // that the tokens decode to
			}
		}
	}
)

func load[T any](t *testing.T, name string) (cases T) {
	t.Helper()
	testdev.OK(t, json.Unmarshal(testdev.Must(os.ReadFile(filepath.Join("testdata", name)))(t), &cases))
	return cases
}

// noise writes the same weights as noise in testdata/make.py.
func noise(t tensor, w *bufio.Writer) error {
	x, values := crc32.ChecksumIEEE([]byte(t.name)), make([]float32, t.size/4)
	for i := range values {
		x = x*1664525 + 1013904223
		values[i] = float32(x>>16)/32768 - 1
	}
	return binary.Write(w, binary.LittleEndian, values)
}

func TestModelSettingsGiveTheTokensOfTransformers(t *testing.T) {
	all := load[modelCases](t, "models.json")
	tensors := testdev.Must(readConfig(all.Base.write(t, nil)))(t).tensors(float32Type)
	for _, c := range all.Cases {
		dir := all.Base.write(t, c.Changes)
		kept := slices.DeleteFunc(slices.Clone(tensors), func(t tensor) bool { return t.name == c.Without })
		testdev.OK(t, writeTensors(filepath.Join(dir, singleFile), kept, noise))
		on := []string{"sim"}
		if c.Name == "sliding_window" { // no other setting changes what the kernels are given
			on = backends
		}
		for _, name := range on {
			t.Run(c.Name+"/"+name, func(t *testing.T) {
				if got, _ := tokensOf(t, options{dir: dir, backend: name, tokens: 16}, all.Prompt); !slices.Equal(got, c.Tokens) {
					t.Errorf("got %v, want %v", got, c.Tokens)
				}
			})
		}
	}
}

func TestTokenizerSettingsGiveTheTokensOfTransformers(t *testing.T) {
	all := load[tokenizerCases](t, "tokenizers.json")
	for _, c := range all.Cases {
		t.Run(c.Base+"/"+c.Name, func(t *testing.T) {
			codec := testdev.Must(readTokenizer(all.Bases[c.Base].write(t, c.Changes)))(t)
			for i, want := range c.Results {
				var back []byte
				for _, token := range want.Tokens {
					back = append(back, codec.decode(token)...)
				}
				if got := testdev.Must(codec.encode(all.Texts[i]))(t); !slices.Equal(got, want.Tokens) || string(back) != want.Text {
					t.Errorf("%q gives\n%v and %q, want\n%v and %q", all.Texts[i], got, back, want.Tokens, want.Text)
				}
			}
		})
	}
}

func TestSettingThatIsNotFollowedIsRefusedByName(t *testing.T) {
	base := load[modelCases](t, "models.json").Base
	maps.Copy(base, load[tokenizerCases](t, "tokenizers.json").Bases["metaspace"])
	split := func(pattern string) string {
		return `"pre_tokenizer": {"type": "Split", "behavior": "Isolated", "pattern": {"Regex": "` + pattern + `"}}`
	}
	for _, c := range []struct{ file, settings, want string }{
		{"config.json", `"of_a_later_release": false`, "of_a_later_release"},
		{"config.json", `"Head_Dim": 8`, "Head_Dim"},
		{"config.json", `"attention_bias": true`, "attention_bias"},
		{"config.json", `"quantization_config": {"bits": 4}`, "quantization_config"},
		{"config.json", `"is_causal": false`, "is_causal"},
		{"config.json", `"attention_chunk_size": 4`, "attention_chunk_size"},
		{"config.json", `"layer_types": ["sliding_attention"]`, "layer_types"},
		{"config.json", `"transformers_weights": "other.safetensors"`, "transformers_weights"},
		{"config.json", `"hidden_act": "gelu"`, "hidden_act"},
		{"config.json", `"hidden_size": 32.5`, "hidden_size"},
		{"config.json", `"vocab_size": null`, "vocab_size"},
		{"config.json", `"sliding_window": 0`, "sliding_window"},
		{"config.json", `"rope_theta": 0`, "rope_theta"},
		{"config.json", `"rope_scaling": {"type": "linear"}`, "factor"},
		{"config.json", `"rope_scaling": {"type": "llama3", "factor": 8, "high_freq_factor": 4}`, "low_freq_factor"},
		{"config.json", `"rope_parameters": {"partial_rotary_factor": 0.5}`, "partial_rotary_factor"},
		{"config.json", `"rope_parameters": {"full_attention": {"rope_theta": 5}}`, "full_attention"},
		{"config.json", `"num_beams": 4`, "num_beams"},
		{"generation_config.json", `"num_beams": 4`, "num_beams"},
		{"generation_config.json", `"penalty_alpha": 0.6`, "penalty_alpha"},
		{"generation_config.json", `"stop_strings": ["."]`, "stop_strings"},
		{"generation_config.json", `"forced_eos_token_id": 0`, "forced_eos_token_id"},
		{"generation_config.json", `"sequence_bias": [[[1], 2.0]]`, "sequence_bias"},
		{"generation_config.json", `"repetition_penalty": 0`, "repetition_penalty"},
		{"generation_config.json", `"eos_token_id": "</s>"`, "eos_token_id"},
		{"adapter_config.json", `"r": 8`, "adapter_config.json"},
		{"tokenizer_config.json", `"tokenizer_class": "CodeLlamaTokenizer"`, "tokenizer_class"},
		{"tokenizer_config.json", `"split_special_tokens": true`, "split_special_tokens"},
		{"tokenizer_config.json", `"fix_mistral_regex": true`, "fix_mistral_regex"},
		{"tokenizer_config.json", `"pad_token": "世界"`, "pad_token"},
		{"special_tokens_map.json", `"extra_special_tokens": {"a": "世界"}`, "extra_special_tokens"},
		{"tokenizer.json", `"added_tokens": [{"content": "a", "both_strip": true}]`, "both_strip"},
		{"tokenizer.json", `"model": {"type": "Unigram", "unk_id": 0, "vocab": [["a", 0]]}`, "Unigram"},
		{"tokenizer.json", `"model": {"type": "BPE", "dropout": 0.1}`, "dropout"},
		{"tokenizer.json", `"model": {"type": "BPE", "end_of_word_suffix": "</w>"}`, "end_of_word_suffix"},
		{"tokenizer.json", `"model": {"type": "BPE", "vocab": {"<0xE2>": 2, "<0x96>": 3, "<0x81>": 4}}`, "byte_fallback"},
		{"tokenizer.json", `"pre_tokenizer": {"type": "Punctuation"}`, "Punctuation"},
		{"tokenizer.json", `"decoder": {"type": "WordPiece"}`, "WordPiece"},
		{"tokenizer.json", `"decoder": {"type": "Strip", "content": " ", "start": 1, "stop": 0}`, "Strip"},
		{"tokenizer.json", split(`\\w+`), `\w`},
		{"tokenizer.json", split(`^a`), "^"},
		{"tokenizer.json", split(`[a-z&&[^b]]`), "&&"},
		{"tokenizer.json", split(`a*`), "a*"},
	} {
		var changes folder
		testdev.OK(t, json.Unmarshal([]byte(`{"`+c.file+`": {`+c.settings+`}}`), &changes))
		err := run(t.Context(), []string{"-model", base.write(t, changes), "-backend", "sim", "-prompt", "世界"}, new(strings.Builder))
		if !errors.Is(err, errModel) || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%s with %s: got %v, want a refusal that names %s", c.file, c.settings, err, c.want)
		}
	}
}
